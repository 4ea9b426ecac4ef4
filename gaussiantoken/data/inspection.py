"""Summarize the splits, classes and skipped files of a data set, for `gaussiantoken inspect-data`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gaussiantoken.data.discovery import EVALUATION_SPLITS, DiscoveredData
from gaussiantoken.data.omissions import Omission, format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.spec import DataLocation
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import read_prefix
from gaussiantoken.utils.outputs import OutputFile, OutputKind

FORMAT = "gaussiantoken.inspect-data"
FORMAT_VERSION = 1


def inspect_data(data: DataLocation) -> dict[str, Any]:
    """Return the splits, counts, classes and skipped files of `data`. A rejected split has an "error" key."""
    discovered = DiscoveredData(data)
    splits: dict[str, dict[str, Any]] = {}
    for split in discovered.splits:
        try:
            splits[split or "all"] = _describe_source(discovered.open_split(split))
        except InputError as error:
            splits[split or "all"] = {"error": str(error)}
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "data": str(discovered.spec),
        "splits": splits,
        "training_split": next((split for split in ("train", "all") if split in splits), None),
        "evaluation_split": next((split for split in (*EVALUATION_SPLITS, "all") if split in splits), None),
        "left_out": [asdict(omission) for omission in discovered.omissions.by_reason.values()],
        "notes": discovered.omissions.notes,
    }


def format_inspection(inspection: dict[str, Any]) -> str:
    rows = [("data", inspection["data"])]
    for name, split in inspection["splits"].items():
        if "error" in split:
            rows.append((name, f"rejected: {split['error']}"))
            continue
        labels = "no labels"
        if classes := split["classes"]:
            names = format_names([entry["name"] or str(entry["label"]) for entry in classes])
            labels = f"{len(classes):,} class{'es' * (len(classes) > 1)} from {split['labels']}: {names}"
        rows.append((name, f"{split['count']:,} images ({split['kind']}); {labels}"))
    training, evaluation = inspection["training_split"], inspection["evaluation_split"]
    training_text = f"{training}, except the held-out images" if training else "nothing: there is no train split"
    evaluation_text = {None: "the model's held-out images", "all": "all, except the model's training images"}
    rows += [("training uses", training_text), ("evaluation uses", evaluation_text.get(evaluation, evaluation))]
    rows += [("skipped", str(Omission(**omission))) for omission in inspection["left_out"]] or [("skipped", "nothing")]
    rows += [("note", note) for note in inspection["notes"]]
    text = "\n".join(f"{name:<16}  {value}" for name, value in rows)
    return text.encode(errors="backslashreplace").decode()  # file names need not be UTF-8


def make_inspection_output(path: Path) -> OutputFile:
    signature = _serialize_json({"format": FORMAT}).removesuffix(b"\n}\n")
    kind = OutputKind("a file written by inspect-data", lambda path: read_prefix(path, len(signature)) == signature)
    return OutputFile(path, kind)


def write_inspection(output: OutputFile, inspection: dict[str, Any]) -> None:
    output.write(_serialize_json(inspection))


def _serialize_json(content: dict[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _describe_source(source: ImageSource) -> dict[str, Any]:
    labels, counts = np.unique(np.zeros(0, np.int64) if source.labels is None else source.labels, return_counts=True)
    classes = [
        {"label": label, "name": source.class_names[label] if source.class_names else None, "count": count}
        for label, count in zip(labels.tolist(), counts.tolist(), strict=True)
    ]
    return {"count": len(source), "kind": source.kind, "labels": source.label_origin, "classes": classes}
