"""A tokenizer as a component of a diffusers pipeline, and the `dtype` and `device` that a pipeline needs."""

import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline

from gaussiantoken import GaussianTokenizer, InputError
from tests.helpers import make_tiny_tokenizer, start_process, wait_for_processes


class LatentPipeline(DiffusionPipeline):
    def __init__(self, vae: GaussianTokenizer, scheduler: DDIMScheduler):
        super().__init__()
        self.register_modules(vae=vae, scheduler=scheduler)

    def __call__(self, latents):
        return self.vae.postprocess(self.vae.decode_latents(latents.to(self.device, self.dtype)))


def test_pipeline_moves_saves_and_loads_a_tokenizer(tmp_path):
    pipeline, latents = LatentPipeline(make_tiny_tokenizer(), DDIMScheduler()).to("cpu"), torch.randn(2, 64, 9)
    assert (pipeline.device, pipeline.dtype) == (torch.device("cpu"), torch.float32)
    pipeline.save_pretrained(tmp_path)
    assert LatentPipeline.from_pretrained(tmp_path)(latents) == pipeline(latents)
    assert LatentPipeline.from_pretrained(tmp_path, vae=pipeline.vae).vae is pipeline.vae
    assert GaussianTokenizer.from_pretrained(tmp_path, subfolder="vae").token_id == pipeline.vae.token_id

    half = LatentPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (half.dtype, half.vae.token_id) == (torch.bfloat16, pipeline.vae.token_id)
    assert half(latents) == pipeline.to(torch.bfloat16)(latents)
    assert pipeline.to("meta").device == torch.device("meta")


PIPELINE_SCRIPT = """
from diffusers import DiffusionPipeline
class Pipeline(DiffusionPipeline):
    def __init__(self, vae):
        self.register_modules(vae=vae)
"""


def test_either_library_may_be_imported_first(tmp_path):
    load_script = """
import sys
from gaussiantoken import GaussianTokenizer
tokenizer = GaussianTokenizer.from_pretrained("small")
assert "diffusers" not in sys.modules
"""
    save_script = f"{load_script}{PIPELINE_SCRIPT}Pipeline(tokenizer).save_pretrained(sys.argv[1])"
    wait_for_processes(start_process(["-c", save_script, tmp_path]))
    script = f"{PIPELINE_SCRIPT}import sys, gaussiantoken; print(Pipeline.from_pretrained(sys.argv[1]).vae.token_id)"
    output = wait_for_processes(start_process(["-c", script, tmp_path]))
    assert GaussianTokenizer.from_pretrained("small").token_id in output


def test_from_pretrained_sets_dtype_and_device():
    tokenizer = GaussianTokenizer.from_pretrained("small", dtype=torch.float16, device="meta")
    assert (tokenizer.dtype, tokenizer.device) == (torch.float16, torch.device("meta"))
    assert {tensor.device for tensor in tokenizer.state_dict().values()} == {tokenizer.device}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be one of torch.float32, .* not torch.int8"),
        ({"dtype": "float16"}, "dtype must be one of .* not 'float16'"),
        ({"dtype": torch.float16, "torch_dtype": torch.float32}, "None or torch.float16, not torch.float32"),
        ({"device": "gpu"}, "device must be an available device, .* not 'gpu'"),
        ({"device": "cuda:99"}, "device must be an available device, .* not 'cuda:99'"),
        ({"device": torch.float16}, "device must be .* not torch.float16"),
    ],
)
def test_from_pretrained_rejects_invalid_dtypes_and_devices(options, message):
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_pretrained("small", **options)
