"""Tokens must not depend on the caller's TF32 settings."""

import json
import os
import threading

import pytest
import torch

from gaussiantoken.utils.precision import disable_tf32
from tests.helpers import make_random_images, make_tiny_tokenizer, start_process, wait_for_processes

# Mixing torch's TF32 APIs in one process raises an error, so each case runs in a subprocess.
CALLER_SETTINGS = {
    "default": "pass",
    "matmul_precision": "torch.set_float32_matmul_precision('medium')",
    "allow_tf32": "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True",
    "fp32_precision": "torch.backends.fp32_precision = 'tf32'",
}
COMPARISON_SCRIPT = """
import json, sys, torch
from gaussiantoken import GaussianTokenizer
from tests.helpers import load_real_crops

backends = torch.backends
settings = [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul]
read_settings = lambda: [setting.fp32_precision for setting in settings]
torch.manual_seed(0)
models = [GaussianTokenizer.from_pretrained(name) for name in ("small", "small-discrete", "small-elastic")]
models.append(GaussianTokenizer.from_config("cifar100", ["model.width=64", "model.blocks=1"]).eval())
models, images, observed_settings = [model.to(sys.argv[1]) for model in models], load_real_crops(), set()
for model in models:
    model.encoder.register_forward_hook(lambda *_: observed_settings.update(read_settings()))
encode_images = lambda: [model.encode(images) for model in models]
collect_tensors = lambda: [tensor for tokens in encode_images() for tensor in (tokens.indices, tokens.means)]
expected = collect_tensors()
exec(sys.argv[2])
caller_settings, actual = read_settings(), collect_tensors()
errors = [float(torch.sub(*pair).abs().max()) for pair in zip(actual, expected)]
print(json.dumps([max(errors), sorted(observed_settings - {"none"}), read_settings() == caller_settings]))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", CALLER_SETTINGS)
def test_encode_overrides_tf32_and_restores_the_callers_settings(name, device):
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "cuda" else ""
    process = start_process(
        ["-c", COMPARISON_SCRIPT, device, CALLER_SETTINGS[name]], CUDA_VISIBLE_DEVICES=visible_devices
    )
    max_error, settings_during_encode, is_restored = json.loads(wait_for_processes(process).splitlines()[-1])
    assert max_error < 1e-5 and settings_during_encode == ["ieee"] and is_restored


def test_tf32_is_disabled_only_in_encode_without_affecting_autocast():
    tokenizer, observed = make_tiny_tokenizer(), []
    convolution_settings = torch.backends.cudnn.conv
    tokenizer.encoder.register_forward_hook(
        lambda _, __, output: observed.append((convolution_settings.fp32_precision, output.dtype))
    )
    tokenizer(make_random_images())
    with torch.autocast("cpu", torch.bfloat16):
        tokenizer.encode(make_random_images())
    assert observed == [("tf32", torch.float32), ("ieee", torch.bfloat16)]


def test_last_exiting_thread_restores_tf32():
    entered, exit_requested = threading.Event(), threading.Event()

    def hold_context():
        with disable_tf32():
            entered.set()
            exit_requested.wait()

    thread = threading.Thread(target=hold_context)
    with disable_tf32():
        thread.start()
        entered.wait()
    precision_while_held = torch.backends.cudnn.conv.fp32_precision
    exit_requested.set()
    thread.join()
    assert (precision_while_held, torch.backends.cudnn.conv.fp32_precision) == ("ieee", "tf32")
