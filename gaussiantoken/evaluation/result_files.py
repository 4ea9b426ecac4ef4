"""The JSON file and the plot of an evaluation."""

import json
import os
from contextlib import ExitStack
from typing import Any

from gaussiantoken.data.png import encode_png, make_png_output
from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.metrics import MetricContext
from gaussiantoken.utils.filesystem import expand_path, read_json
from gaussiantoken.utils.outputs import OutputFile, OutputKind
from gaussiantoken.visualization.plots import plot_code_usage


def is_evaluation_result(value: object) -> bool:
    match value:
        case {"count": int(), "protocol": {"gaussiantoken": str()}}:
            return True
    return False


RESULT_FILE = OutputKind("from an earlier `eval --json`", lambda path: is_evaluation_result(read_json(path)))


class ResultFiles:
    """The optional outputs of `evaluate`. Call `acquire` and `write` on the main rank only."""

    def __init__(self, json_file: str | os.PathLike[str] | None, plot: str | os.PathLike[str] | None) -> None:
        if json_file and plot and expand_path(json_file).resolve() == expand_path(plot).resolve():
            raise InputError(f"--json and --plot both name {plot}: choose two files")
        self._json = None if json_file is None else OutputFile(json_file, RESULT_FILE)
        self._plot = None if plot is None else make_png_output(plot)

    def acquire(self, cleanup: ExitStack) -> None:
        """Check both paths, and lock them until `cleanup` exits."""
        for output in filter(None, (self._json, self._plot)):
            cleanup.enter_context(output.acquire())

    def write(self, result: dict[str, Any], context: MetricContext) -> None:
        if self._json is not None:
            self._json.write((json.dumps(result, indent=2) + "\n").encode())
        if self._plot is not None:
            self._plot.write(encode_png(plot_code_usage(context.codebook_usage.get_counts_by_codebook())))
