"""Read and write YAML, with limits on its size."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML, YAMLError, events

from gaussiantoken.errors import InputError

MAX_YAML_BYTES = 1 << 20
MAX_YAML_DEPTH = 32
MAX_YAML_NODES = 10_000  # with aliases expanded


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over {MAX_YAML_BYTES:,} bytes, too large for a config")
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold YAML sections, such as `model:`")
    return content


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        _check_yaml_size(YAML(typ="safe", pure=True).parse(text), origin)
        return YAML(typ="safe", pure=True).load(text)
    except InputError:
        raise
    # ruamel's constructors raise the built-in errors for a malformed date, number, tag or key.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from error


def _check_yaml_size(stream: Iterable[events.Event], origin: str) -> None:
    """Check the depth and the node count, both with aliases expanded, before any node is constructed."""
    node_count = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # node count and height
    open_nodes: list[tuple[str | None, int]] = []  # anchor, and node count before the node
    max_depths = [0]  # reached so far within the document and within each open node
    for event in stream:
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = (MAX_YAML_NODES, 0)  # a node that holds an alias of itself is infinite
            open_nodes.append((event.anchor, node_count))
            max_depths.append(len(open_nodes))
            node_count += 1
        elif isinstance(event, events.CollectionEndEvent):
            (anchor, start), depth = open_nodes.pop(), max_depths.pop()
            anchors[anchor] = (node_count - start, depth - len(open_nodes))
            max_depths[-1] = max(max_depths[-1], depth)
        elif isinstance(event, events.AliasEvent):
            count, height = anchors.get(event.anchor, (1, 0))
            node_count, max_depths[-1] = node_count + count, max(max_depths[-1], len(open_nodes) + height)
        elif isinstance(event, events.ScalarEvent):
            node_count += 1
        if max_depths[-1] > MAX_YAML_DEPTH:
            raise InputError(f"{origin} is nested more than {MAX_YAML_DEPTH} levels deep, too deep for a config")
        if node_count > MAX_YAML_NODES:
            raise InputError(f"{origin} expands to more than {MAX_YAML_NODES:,} values, too large for a config")


def write_yaml(config: BaseModel, file: Any) -> None:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(config.model_dump(mode="json"), file)
