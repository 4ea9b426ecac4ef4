"""Chunked computations have a bounded peak resident set size, including malloc fragmentation."""

import sys
from functools import partial

import pytest
import torch

from benchmarks.memory import measure_peak_increase
from benchmarks.splatting import make_forward_backward
from gaussiantoken import splat
from gaussiantoken.models.quantizers.codebook import Codebook
from gaussiantoken.utils.nearest_codes import find_nearest_codes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_update_of_16384_codes_with_16384_vectors_allocates_under_200_mb():
    vectors, codebook = torch.randn(16384, 8), Codebook(16384, 8, decay=0.8, restart_below=0.1)
    assert (
        measure_peak_increase(
            lambda: codebook.update_codes(vectors, find_nearest_codes(vectors, codebook.codes), torch.tensor(True))
        )
        < 200
    )


def test_reference_splat_memory_is_independent_of_the_map_size():
    splat_reference = partial(splat, backend="reference")
    small_map_megabytes, large_map_megabytes = (
        measure_peak_increase(make_forward_backward(splat_reference, (1, 4096, 8, 64, width), "cpu"))
        for width in (64, 192)
    )
    assert large_map_megabytes < 1.25 * small_map_megabytes
