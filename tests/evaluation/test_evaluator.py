import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gaussiantoken import InputError
from gaussiantoken.evaluation import evaluate, feature_extractors, metrics
from gaussiantoken.images.crops import crop_adm, crop_center
from tests.helpers import (
    ROOT,
    MaliciousPickle,
    make_test_image,
    make_tiny_tokenizer,
    start_process,
    start_ranks,
    wait_for_processes,
    write_test_images,
)

NETWORK_FREE_METRICS = ["psnr", "ssim", "utilization", "perplexity"]


@pytest.fixture
def extractor_batch_sizes(monkeypatch):
    """Replace Inception with 192 pixel means, and return the list of the batch_size sizes that it receives."""
    batch_sizes = []

    def extract_features(pixels):
        batch_sizes.append(len(pixels))
        return torch.nn.functional.adaptive_avg_pool2d(pixels / 255, 8).flatten(1)

    extractor = feature_extractors.FeatureExtractor("rfid", "pixel means", "0", extract_features)
    monkeypatch.setattr(metrics, "load_fid_inception", lambda *arguments: extractor)
    return batch_sizes


@pytest.mark.parametrize("crop", ["adm", "authors"])
def test_exact_reconstruction_of_non_square_images_has_optimal_metrics(
    tmp_path, extractor_batch_sizes, monkeypatch, crop
):
    tokenizer, inputs = make_tiny_tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda images, budget: inputs.append(images) or encode(images))
    monkeypatch.setattr(tokenizer, "decode", lambda tokens: inputs.pop())
    result = evaluate(tokenizer, write_test_images(tmp_path, 20, size=(90, 25)), ["rfid", "psnr", "ssim"], crop=crop)
    assert [result[name] for name in ("rfid", "psnr", "ssim")] == pytest.approx([0, 100, 1], abs=1e-4)


def test_rfid_is_finite_with_fewer_images_than_feature_dimensions(tmp_path, extractor_batch_sizes):
    result = evaluate(make_tiny_tokenizer(), write_test_images(tmp_path, 100), ["rfid"])
    assert 0 < result["rfid"] < 1e3 and result["count"] == result["protocol"]["count"] == 100


def test_rfid_rejects_a_single_image(tmp_path, extractor_batch_sizes):
    with pytest.raises(InputError, match="at least 2 images"):
        evaluate(make_tiny_tokenizer(), write_test_images(tmp_path, 1), ["rfid"])


def assert_rfid_equals_torch_fidelity(weights, tmp_path):
    from torch_fidelity import calculate_metrics

    data = write_test_images(tmp_path / "data", 6, size=(50, 40))
    result = evaluate(make_tiny_tokenizer(), data, ["rfid"], inception_weights=weights, npz=tmp_path)
    for name in ("reference", "reconstructions"):
        (tmp_path / name).mkdir()
        for index, pixels in enumerate(np.load(tmp_path / f"{name}.npz")["arr_0"]):
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.png")
    inputs = {"input1": str(tmp_path / "reference"), "input2": str(tmp_path / "reconstructions")}
    options = {"fid": True, "cuda": False, "verbose": False, "cache": False, "save_cpu_ram": True}
    expected = calculate_metrics(**inputs, **options, feature_extractor_weights_path=weights)
    assert expected["frechet_inception_distance"] > 0.1
    assert result["rfid"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-3)
    return result


def test_rfid_equals_torch_fidelity_on_the_same_weights(inception_file, tmp_path, monkeypatch):
    sha256 = hashlib.sha256(Path(inception_file).read_bytes()).hexdigest()
    monkeypatch.setattr(feature_extractors, "INCEPTION_SHA256_PREFIX", sha256[:8])
    result = assert_rfid_equals_torch_fidelity(inception_file, tmp_path)
    assert result["protocol"]["networks"]["rfid"]["sha256"] == sha256


@pytest.mark.skipif("GAUSSIANTOKEN_TEST_INCEPTION" not in os.environ, reason="needs GAUSSIANTOKEN_TEST_INCEPTION")
def test_rfid_equals_torch_fidelity_on_the_standard_weights(tmp_path):
    result = assert_rfid_equals_torch_fidelity(os.environ["GAUSSIANTOKEN_TEST_INCEPTION"], tmp_path)
    assert result["protocol"]["networks"]["rfid"]["sha256"].startswith("6726825d")


@pytest.mark.skipif("GAUSSIANTOKEN_TEST_DOWNLOADS" not in os.environ, reason="needs GAUSSIANTOKEN_TEST_DOWNLOADS")
def test_downloaded_networks_give_positive_metrics(tmp_path):
    result = evaluate(make_tiny_tokenizer(), write_test_images(tmp_path, 6), ["lpips"], fd_networks=["dinov2"])
    assert result["fd_dinov2"] > 0 and result["lpips"] > 0 and "rfid" not in result


def test_rfid_rejects_nonstandard_inception_weights(image_directory, inception_file):
    with pytest.raises(InputError, match=r"not the standard Inception weights"):
        evaluate(make_tiny_tokenizer(), image_directory, inception_weights=inception_file)


def test_nonstandard_inception_weights_are_named_by_their_hash(inception_file):
    extractor = feature_extractors.load_feature_extractor(inception_file, torch.device("cpu"))
    assert extractor.metric_name == f"fd_inception_{hashlib.sha256(Path(inception_file).read_bytes()).hexdigest()[:8]}"


def test_timm_distance_is_reported_under_the_model_name(image_directory, monkeypatch):
    import timm

    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    result = evaluate(make_tiny_tokenizer(), image_directory, ["psnr"], fd_networks=["test_resnet"])
    assert result["fd_test_resnet"] > 0 and "rfid" not in result
    assert len(result["protocol"]["networks"]["fd_test_resnet"]["sha256"]) == 64


def test_weights_file_executes_no_pickled_code(tmp_path):
    torch.save(MaliciousPickle(tmp_path / "executed"), tmp_path / "weights.pth")
    with pytest.raises(InputError, match="more than weights"):
        feature_extractors.load_feature_extractor(str(tmp_path / "weights.pth"), torch.device("cpu"))
    assert not (tmp_path / "executed").exists()


def test_default_rfid_is_none_without_the_standard_weights(image_directory, vgg_file, monkeypatch):
    monkeypatch.setattr(feature_extractors, "is_offline_mode", lambda: True)
    result = evaluate(make_tiny_tokenizer(), image_directory, vgg_weights=vgg_file)
    assert result["rfid"] is None and all(result[name] > 0 for name in (*NETWORK_FREE_METRICS, "lpips"))
    assert "--inception-weights" in result["unavailable"]["rfid"] and "--fd-network" in result["unavailable"]["rfid"]


@pytest.mark.parametrize("options", [{"metrics": ["rfid"]}, {"require_rfid": True}])
def test_requested_rfid_raises_without_the_standard_weights(image_directory, options, monkeypatch):
    monkeypatch.setattr(feature_extractors, "is_offline_mode", lambda: True)
    with pytest.raises(InputError, match="standard Inception weights"):
        evaluate(make_tiny_tokenizer(), image_directory, **options)


def test_eval_rfid_script_suggests_no_other_metric(image_directory, inception_file):
    arguments = [ROOT / "eval_rfid.py", "--model", "small", "--data"]
    for extra_arguments, expected in [
        ([image_directory], "pass --inception-weights FILE"),
        ([image_directory, "--inception-weights", inception_file], "Pass a copy of https://"),
        ([image_directory / "0000.png"], "pass more data"),
    ]:
        output = wait_for_processes(start_process([*arguments, *extra_arguments], HF_HUB_OFFLINE=1), exit_code=1)
        assert expected in output and "--fd-network" not in output and "--metrics" not in output


def test_jobs_leave_accelerate_mixed_precision_unset(image_directory, tmp_path):
    script = f"""
import accelerate
from gaussiantoken.evaluation import evaluate
from gaussiantoken.training import train
from tests.helpers import make_quick_config, make_tiny_tokenizer
evaluate(make_tiny_tokenizer(), {str(image_directory)!r}, ["psnr"])
train(make_quick_config(), {str(image_directory)!r}, {str(tmp_path)!r})
print(accelerate.Accelerator(mixed_precision="bf16").mixed_precision)
"""
    assert wait_for_processes(start_process(["-c", script])).split()[-1] == "bf16"


def test_reference_statistics_cache_is_keyed_by_the_cropped_content(image_directory, tmp_path, extractor_batch_sizes):
    tokenizer = make_tiny_tokenizer()

    def measure_rfid(data, **options):
        """Return rFID and the number of images that the extractor received."""
        extractor_batch_sizes.clear()
        return evaluate(tokenizer, data, ["rfid"], **options)["rfid"], sum(extractor_batch_sizes[1:])

    rfid, extracted_count = measure_rfid(image_directory)
    copy = shutil.copytree(image_directory, tmp_path / "copy")
    assert extracted_count == 202 and measure_rfid(copy) == (pytest.approx(rfid), 101)
    assert measure_rfid(copy, crop="authors")[1] == measure_rfid(copy, size=16)[1] == 202
    original_stat = (copy / "0007.png").stat()
    make_test_image(999).save(copy / "0007.png")
    os.utime(copy / "0007.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert measure_rfid(copy)[1] == 202


def test_bits_per_image_counts_the_decoded_tokens(image_directory):
    tokenizer = make_tiny_tokenizer()
    assert evaluate(tokenizer, image_directory, ["psnr"])["bits_per_image"] == 64 * (6 + 80)
    assert evaluate(tokenizer, image_directory, ["psnr"], compact=False)["bits_per_image"] == 64 * (6 + 160)
    assert evaluate(make_tiny_tokenizer("residual"), image_directory, ["psnr"])["bits_per_image"] == 64 * 12


@pytest.mark.parametrize(("name", "crop"), [("adm", crop_adm), ("authors", crop_center)])
def test_npz_contains_the_cropped_images_in_order(tmp_path, name, crop):
    data = write_test_images(tmp_path / "data", 5, size=(70, 50))
    evaluate(make_tiny_tokenizer(), data, ["psnr"], crop=name, npz=tmp_path / "npz", batch_size=2)
    expected = np.stack([crop(make_test_image(seed, (70, 50)), 32) for seed in range(5)])
    assert np.array_equal(np.load(tmp_path / "npz" / "reference.npz")["arr_0"], expected)
    assert sorted(path.name for path in (tmp_path / "npz").iterdir()) == ["reconstructions.npz", "reference.npz"]


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_image_raises_with_its_path(tmp_path, workers):
    (write_test_images(tmp_path, 5) / "0003.png").write_bytes(b"")
    with pytest.raises(InputError, match=r"^\S*0003.png is empty$"):
        evaluate(make_tiny_tokenizer(), tmp_path, ["psnr"], workers=workers)


def test_train_split_is_evaluated_only_on_request(tmp_path):
    write_test_images(tmp_path / "train", 5)
    with pytest.raises(InputError, match="--split train"):
        evaluate(make_tiny_tokenizer(), tmp_path, ["psnr"])
    assert evaluate(make_tiny_tokenizer(), tmp_path, ["psnr"], split="train")["count"] == 5


def test_metrics_do_not_depend_on_the_callers_precision(image_directory):
    script = f"""
import accelerate, torch
from gaussiantoken.evaluation import evaluate
from tests.helpers import make_tiny_tokenizer
accelerate.Accelerator(mixed_precision="bf16")
model = make_tiny_tokenizer()
expected = evaluate(model, {str(image_directory)!r}, ["psnr", "ssim"])
torch.backends.cudnn.conv.fp32_precision = "ieee"
with torch.autocast("cpu", torch.bfloat16):
    print(evaluate(model, {str(image_directory)!r}, ["psnr", "ssim"]) == expected)
"""
    assert wait_for_processes(start_process(["-c", script])).split()[-1] == "True"


def test_text_file_is_rejected_as_weights(tmp_path):
    (tmp_path / "page.pth").write_text("Repository not found")
    with pytest.raises(InputError, match=r"page\.pth is damaged"):
        feature_extractors.load_feature_extractor(str(tmp_path / "page.pth"), torch.device("cpu"))


RANKS_SCRIPT = """
import json, os, sys, torch
from gaussiantoken import GaussianTokenizer
from gaussiantoken.data.discovery import dataset as discovery
from gaussiantoken.evaluation import metrics
from gaussiantoken.evaluation import feature_extractors
from gaussiantoken.evaluation import evaluate
directory, data, batch_size = sys.argv[1:]
extract = lambda pixels: torch.nn.functional.adaptive_avg_pool2d(pixels / 255, 4).flatten(1)
metrics.load_fid_inception = lambda *_: feature_extractors.FeatureExtractor("rfid", "means", batch_size, extract)
list_paths = discovery.list_paths
discovery.list_paths = lambda *arguments: print("listed") or list_paths(*arguments)
result = evaluate(
    GaussianTokenizer.from_pretrained(directory), data, ["rfid", "psnr", "ssim", "utilization", "perplexity"],
    batch_size=int(batch_size), workers=1, npz=f"{directory}/{batch_size}",
)
json.dump(result, open(f"{directory}/{batch_size}/{os.environ['RANK']}.json", "w"))
"""


def test_results_do_not_depend_on_rank_count_or_batch_size(image_directory, tmp_path):
    make_tiny_tokenizer().save_pretrained(tmp_path)
    results = []
    for count, batch_size in ((1, 101), (2, 7), (3, 50)):
        assert (
            wait_for_processes(*start_ranks(["-c", RANKS_SCRIPT, tmp_path, image_directory, batch_size], count)).count(
                "listed"
            )
            == 1
        )
        result = json.loads((tmp_path / str(batch_size) / f"{count - 1}.json").read_text())
        results.append([result[name] for name in ("count", "rfid", *NETWORK_FREE_METRICS)])
        assert (tmp_path / str(batch_size) / "reference.npz").read_bytes() == (
            tmp_path / "101" / "reference.npz"
        ).read_bytes()
    assert results[0][0] == 101 and results[1:] == [pytest.approx(results[0], rel=1e-4)] * 2
