import math

import numpy as np
import pytest
from constriction import stream

from gaussiantoken.serialization.entropy_model import PayloadReader
from gaussiantoken.serialization.multiset_coder import read_multiset, write_multiset


def encode_and_decode(atoms, box_size):
    shape_weights = np.ones(box_size[2])
    encoder = stream.queue.RangeEncoder()
    sort_keys = write_multiset(atoms, box_size[:2], shape_weights, encoder)
    payload = encoder.get_compressed().astype("<u4").tobytes()
    decoded = read_multiset(len(atoms), box_size[:2], shape_weights, PayloadReader(payload, "the file"))
    assert decoded.tolist() == atoms[sort_keys.argsort()].tolist()
    return 8 * len(payload)


@pytest.mark.parametrize("seed", range(30))
def test_any_multiset_round_trips(seed):
    rng = np.random.default_rng(seed)
    box_size = tuple(int(side) for side in rng.integers(1, (20, 20, 10)))
    probabilities = rng.dirichlet(np.full(math.prod(box_size), rng.choice([0.01, 1, 100])))
    encode_and_decode(rng.choice(len(probabilities), int(rng.integers(1, 3000)), p=probabilities), box_size)


@pytest.mark.parametrize("atom", [0, 1000, 2047])
def test_one_repeated_atom_round_trips(atom):
    encode_and_decode(np.full(200_000, atom), (16, 16, 8))


def test_uniform_atoms_cost_about_the_multiset_bound():
    bits = encode_and_decode(np.random.default_rng(0).integers(0, 2048, 200), (16, 16, 8))
    assert bits < math.log2(math.comb(2048 + 199, 200)) + 80


def test_clustered_atoms_cost_less():
    bits = encode_and_decode(np.random.default_rng(0).integers(0, 256, 200), (16, 16, 8))
    assert bits < 0.7 * math.log2(math.comb(2048 + 199, 200))
