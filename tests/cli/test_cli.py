import json
import re
import shlex

import pytest

from gaussiantoken.cli.main import build_parser
from tests.helpers import QUICK_OVERRIDES, ROOT, make_tiny_tokenizer, run_cli, start_process, wait_for_processes

COMMAND_NAMES = ["train", "eval", "crop", "report", "inspect-data", "show", "reconstruct", "encode", "decode"]
COMMAND_NAMES += ["train-generator", "sample", "convert"]


@pytest.fixture
def model(tmp_path):
    make_tiny_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_eval_reports_the_held_out_metrics_of_a_trained_run(image_directory, tmp_path, capsys, vgg_file, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    run_cli(
        "train", "train.seed=3", "--config", "small", "--data", image_directory, "--out", tmp_path, *QUICK_OVERRIDES
    )
    run_cli(
        "eval",
        "--model",
        tmp_path,
        "--data",
        image_directory,
        "--vgg-weights",
        vgg_file,
        "--json",
        tmp_path / "new" / "a.json",
    )
    result, output = json.loads((tmp_path / "new" / "a.json").read_text()), capsys.readouterr()
    assert result["rfid"] is None and result["bits_per_image"] == 64 * 86
    assert all(f"{result[name]:.4f}" in output.out for name in ("psnr", "ssim", "lpips", "utilization", "perplexity"))
    assert (result["protocol"]["crop"], result["protocol"]["size"], result["count"]) == ("adm", 32, 8)
    assert "Found 101 images" in output.err and "8 held-out images" in output.err
    assert "seed: 3" in (tmp_path / "config.yaml").read_text()


def test_eval_rfid_fails_without_the_standard_weights(image_directory, model):
    output = wait_for_processes(
        start_process([ROOT / "eval_rfid.py", "--model", model, "--data", image_directory], HF_HUB_OFFLINE=1),
        exit_code=1,
    )
    assert "--inception-weights" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config smal --data {data} --out {new}", "neither a file nor a preset"),
        ("train --config small --data {data} --out {new} train.step=1", "did you mean train.steps"),
        ("train --config small --data {new} --out {new}", "no data at"),
        ("train --config small --data {model} --out {new}", "no images found"),
        ("train --config small --data {data} --out {new} train.init_from={model} model.width=8", "own architecture"),
        ("train --config small --data {data} --out {new} train.init_from=small-elastic train.compile=true", "compile"),
        (
            "train --config small --data {data} --out {new} train.init_from=small-elastic train.decoder_only=true",
            "encodes through the decoder",
        ),
        ("eval --model {model} --data=", "--data has no value"),
        ("eval --model {new} --data {data}", "no model directory"),
        ("eval --model {model} --data {data} --metrics fid", "unknown metric 'fid'"),
        ("eval --model {model} --data {data} --split test", "no test split"),
        ("eval --model {model} --data {data} --metrics psnr --fd-network nonet", "not a timm model"),
        ("reconstruct --model {model} --out {new} {data}/absent.png", "no file at"),
        ("reconstruct --model {model} --out {data} {data}/0000.png", "will not be overwritten"),
        ("reconstruct --model {model} --out {new} {model}/config.json {model}/config.yaml", "would both be written"),
        ("encode --model {model} --out {new}", "either image files or --data"),
        ("encode --model {model} --out {new} --size 8 {data}/0000.png", "--size applies only to --data"),
        ("encode --model {model} --out {new} --data {data} --split dev", "unknown split"),
        ("encode --model {model} --out {model} --data {data}", "not empty"),
        ("decode --model {model} --out {new} {data}", "no token shards"),
        ("decode --model {model} --out {new} {data}/0000.png", "not in the gaussiantoken.image format"),
        ("decode --model {model} --out {new} {model}/model.safetensors", "not in the gaussiantoken.tokens format"),
        ("train-generator --model {model} --shards {data} --out {new}", "geometry is continuous"),
        ("sample --model {model} --generator {model} --out {new}", "not a generator"),
        ("sample --model {model} --generator {data} --out {new}", "no finished generator"),
        ("report --model {model} {new} --data {data} --out {new}", "no model directory"),
        ("eval --model {model} --data {data} --metrics file_bits --geometry-bits 32", "cannot be used with float32"),
        ("eval --model {model} --data {data} --budget 64", "fixed count"),
        ("eval --model small-elastic --data {data} --budget 200", "from 16 to 128 Gaussians, not 200"),
        ("eval --model {model} --data {data} --plot {new}", "must be a .png file"),
        ("report --model {model} --data {data} --budget 64 --out {new}", "fixed count"),
        ("reconstruct --model {model} --psnr 30 --out {new} {data}/0000.png", "fixed count"),
        ("encode --model small-elastic --psnr 30 --out {new} --data {data}", "--psnr applies only to image files"),
        ("encode --model small-elastic --budget 3 --out {new} --data {data}", "from 16 to 128"),
        ("show {data}/0000.png --model small-elastic --budget 20 --psnr 30", "not both"),
        ("show {data}/absent.png", "no file at"),
        ("show {model}/config.json --out {new}/a.png", "not an image"),
        ("convert {model}/config.json --out {model}", "not empty"),
        ("convert {data}/0000.png --out {new}", "no config.yaml"),
    ],
)
def test_invalid_input_exits_with_a_message_before_any_output(command, message, image_directory, model, tmp_path):
    (model / "config.yaml").touch()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_cli(
            *(argument.format(data=image_directory, model=model, new=tmp_path / "new") for argument in command.split())
        )
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_help_examples_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli(command, "--help")
    examples = [shlex.split(line) for line in capsys.readouterr().out.partition("example:\n")[2].splitlines()]
    assert examples
    for program, *arguments in examples:
        assert (program, build_parser().parse_args(arguments).command) == ("gaussiantoken", command)


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--help")
    assert re.findall(r"^    ([a-z-]+)", capsys.readouterr().out, re.MULTILINE) == COMMAND_NAMES


def list_imported_modules(statement):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {statement}"
    return set(wait_for_processes(start_process(["-c", script])).splitlines()[-1].split())


def test_help_imports_no_heavy_library():
    modules = list_imported_modules("from gaussiantoken.cli import main; main(['--help'])")
    assert "gaussiantoken.cli.main" in modules and modules.isdisjoint({"torch", "numpy", "pydantic"})


def test_decode_show_and_sample_jobs_do_not_import_the_evaluator():
    jobs = ["pipelines.decode_dataset", "pipelines.image_files", "generation.sampling"]
    modules = list_imported_modules("import " + ", ".join(f"gaussiantoken.{job}" for job in jobs))
    assert "torch" in modules and modules.isdisjoint({"gaussiantoken.evaluation", "gaussiantoken.training"})


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--count", "0", "a positive integer"),
        ("--seed", "x", "a non-negative integer"),
        ("--temperature", "nan", "a positive finite number"),
        ("--temperature", "x", "a positive finite number"),
    ],
)
def test_invalid_number_is_rejected_by_the_parser(option, value, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_cli("sample", option, value)
    assert f"{option}: expected {message}, not '{value}'" in capsys.readouterr().err
