import logging
import os

import pytest
import torch

# huggingface_hub reads HF_HUB_OFFLINE on import, so it must be set before the imports below.
if not os.environ.get("GAUSSIANTOKEN_TEST_DOWNLOADS"):
    os.environ["HF_HUB_OFFLINE"] = "1"

from tests.helpers import write_test_images
from vqgan_trunk.lpips import LPIPS


def pytest_configure(config):
    # Most tests need deterministic CPU kernels, and accelerate fixes one device per process.
    if config.getoption("markexpr") != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if hasattr(config, "workerinput"):  # pytest-xdist workers share the CPU cores
        torch.set_num_threads(1)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and `-m cuda`")


@pytest.fixture(autouse=True)
def isolate_global_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GAUSSIANTOKEN_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path_factory.getbasetemp() / "torch"))
    for name, value in (("handlers", []), ("propagate", True)):  # the CLI modifies both attributes
        monkeypatch.setattr(logging.getLogger("gaussiantoken"), name, value)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Return a directory of 101 images of 32 x 32 pixels."""
    return write_test_images(tmp_path_factory.mktemp("photos"), 101)


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Return the path of random VGG16 weights, Kaiming-initialized so that activations neither vanish nor explode."""
    torch.manual_seed(0)
    weights = {f"features.{name}": tensor for name, tensor in LPIPS(None).features.state_dict().items()}
    for tensor in weights.values():
        if tensor.ndim == 4:
            torch.nn.init.kaiming_normal_(tensor)
    path = tmp_path_factory.mktemp("weights") / "vgg.pth"
    torch.save(weights, path)
    return str(path)


@pytest.fixture(scope="session")
def inception_file(tmp_path_factory):
    """Return the path of random weights for torch-fidelity's Inception, Kaiming-initialized for feature variance."""
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save({}, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *arguments: None)
        network = FeatureExtractorInceptionV3("inception", ["2048"], str(path))
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path)
    return str(path)
