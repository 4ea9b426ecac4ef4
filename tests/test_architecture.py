import ast
import inspect
import re
import shutil
import zipfile
from graphlib import TopologicalSorter

import pytest

import gaussiantoken
from gaussiantoken.config.loader import list_presets
from tests.helpers import ROOT, start_process, wait_for_processes

PACKAGE = ROOT / "gaussiantoken"
# A package may import only from later rows. docs/architecture.md has the same table.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["training", "generation", "pipelines"],
    ["evaluation"],
    ["visualization", "serialization"],
    ["data"],
    ["models"],
    ["tokens", "ops", "images"],
    ["config"],
    ["utils"],
    ["errors"],
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for package in (PACKAGE, ROOT / "vqgan_trunk")
    for path in package.rglob("*.py")
}


def list_imports(node, include_type_checking=True):
    """Return the modules of this repository that `node` imports. An exported name counts as its defining module."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not include_type_checking:
        return set()
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names} & MODULES.keys()
    if isinstance(node, ast.ImportFrom) and node.module == "gaussiantoken":
        return {getattr(getattr(gaussiantoken, alias.name), "__module__", "") for alias in node.names} & MODULES.keys()
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0
        submodules = (f"{node.module}.{alias.name}" for alias in node.names)
        return {name if name in MODULES else node.module for name in submodules} & MODULES.keys()
    return set().union(*(list_imports(child, include_type_checking) for child in ast.iter_child_nodes(node)))


def get_subpackage(module):
    return module.split(".")[1] if module.startswith("gaussiantoken.") else None


def test_imports_point_to_lower_layers():
    edges = {
        (get_subpackage(name), get_subpackage(imported))
        for name, tree in MODULES.items()
        for imported in list_imports(tree)
    }
    assert ("training", "models") in edges
    assert [(a, b) for a, b in edges if a and b and a != b and DEPTHS[b] <= DEPTHS[a]] == []


def test_the_trunk_does_not_import_the_library():
    imported = {name for module, tree in MODULES.items() if module.startswith("vqgan") for name in list_imports(tree)}
    assert {name.split(".")[0] for name in imported} == {"vqgan_trunk"}


def test_modules_have_no_import_cycle():
    graph = {name: list_imports(tree, include_type_checking=False) - {name} for name, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_architecture_page_lists_the_layers_in_order():
    section = (ROOT / "docs" / "architecture.md").read_text().split("## Layers")[1].split("##")[0]
    assert re.findall(r"(?m)^\| \d+ \| `(\w+)", section) == [name for layer in LAYERS[1:] for name in layer]


def test_at_most_five_modules_are_outside_a_subpackage():
    assert len(list(PACKAGE.glob("*.py"))) <= 5


def test_only_heads_and_convert_depend_on_a_specific_head():
    head_names, violations = {"query", "dense", "grid", "elastic", "pursuit"}, []
    for name, tree in MODULES.items():
        if name.startswith(("gaussiantoken.models.heads", "gaussiantoken.models.convert")):
            continue
        branches = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.MatchValue | ast.Dict)]
        constants = {node.value for branch in branches for node in ast.walk(branch) if isinstance(node, ast.Constant)}
        imports = {
            imported
            for imported in list_imports(tree)
            if head_names & set(imported.split(".")) and ".heads." in imported
        }
        if (constants & head_names and name != "gaussiantoken.config.registry") or imports:
            violations.append(name)
    assert violations == []


def test_the_generator_uses_the_tokenizer_through_public_names():
    trees = [tree for name, tree in MODULES.items() if get_subpackage(name) == "generation"]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    internal = ("models", "tokens", "serialization", "ops")
    assert [node.module for node in nodes if get_subpackage(node.module) in internal] == []
    assert any(node.module == "gaussiantoken" for node in nodes)


@pytest.mark.parametrize("name", gaussiantoken.__all__)
def test_exported_names_are_documented(name):
    exported, reference = getattr(gaussiantoken, name), (ROOT / "docs" / "api.md").read_text()
    assert re.search(rf"`{name}\b", reference)
    members = re.findall(r"(?m)^\| `\.(\w+)\(", reference.partition(f"## `{name}`")[2].partition("\n## ")[0])
    for documented in (exported, *(getattr(exported, member) for member in members)):
        assert documented.__doc__, documented
        if inspect.isroutine(documented):
            parameters = inspect.signature(documented).parameters.keys() - {"self"}
            assert [key for key in parameters if not re.search(rf"\b{key}\b", documented.__doc__)] == [], documented


def test_help_loads_no_torch_and_inference_nothing_that_only_jobs_need():
    script = """
import sys
import gaussiantoken.cli
assert "torch" not in sys.modules
import torch
from gaussiantoken import GaussianTokenizer, Tokens, splat
tokenizer = GaussianTokenizer.from_config("small")
tokenizer.decode(tokenizer.encode(torch.zeros(1, 3, 32, 32)))
heavy = "accelerate torchmetrics torchvision timm pyarrow PIL tensorboard huggingface_hub torch._dynamo"
heavy += " transformers matplotlib diffusers sympy"
print([name for name in heavy.split() if name in sys.modules], callable(gaussiantoken.splat))
"""
    assert wait_for_processes(start_process(["-c", script])).strip() == "[] True"


def test_the_wheel_has_every_module_and_finds_its_presets(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "*venv*"))
    wait_for_processes(start_process(["-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    modules = [
        path.relative_to(ROOT) for name in ("gaussiantoken", "vqgan_trunk") for path in (ROOT / name).rglob("*.py")
    ]
    modules += [path.relative_to(ROOT) for path in ROOT.glob("gaussiantoken/bundled/*/*")]
    assert [module for module in modules if not (tmp_path / "installed" / module).exists()] == []
    script = "from gaussiantoken.config.loader import list_presets; print(*list_presets().values(), sep='\\n')"
    found = wait_for_processes(start_process(["-P", "-c", script], PYTHONPATH=tmp_path / "installed")).splitlines()
    assert found == [
        str(tmp_path / "installed" / "gaussiantoken" / "presets" / f"{name}.yaml") for name in list_presets()
    ]
