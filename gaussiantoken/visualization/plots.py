"""Matplotlib plots. Each function imports Matplotlib itself, because most jobs draw no plot."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from gaussiantoken.data.png import SOFTWARE

PLOT_DPI = 110
RATE_DISTORTION_HEIGHT_INCHES = 4.6


def plot_rate_distortion(rows: Sequence[Mapping[str, Any]], axis_labels: Mapping[str, str], title: str) -> bytes:
    """Return a PNG with a panel for each metric in `axis_labels`, plotted against `file_bits`.

    Rows with the same `codec` form one curve. Every other row is labeled with its `name`, and is a point, or a
    horizontal line if it has no `file_bits`.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7, 4.2 * len(axis_labels)), RATE_DISTORTION_HEIGHT_INCHES), layout="constrained")
    models, handles = [row for row in rows if "codec" not in row and "file_bits" in row], []
    unsized = [row for row in rows if "file_bits" not in row]
    codecs = dict.fromkeys(row["codec"] for row in rows if "codec" in row)
    for axes, metric in zip(figure.subplots(1, len(axis_labels), squeeze=False)[0], axis_labels, strict=True):
        points = zip(models, cycle("o^sDvP"))
        handles = [axes.plot(row["file_bits"], row[metric], marker, zorder=3)[0] for row, marker in points]
        for index, row in enumerate(unsized, start=len(models)):
            handles.append(axes.axhline(row[metric], color=f"C{index}", linewidth=1))
        for codec, style in zip(codecs, cycle((".:", ".--"))):
            curve = [(row["file_bits"], row[metric]) for row in rows if row.get("codec") == codec]
            handles += axes.plot(*zip(*curve, strict=True), style, color="gray")
        axes.set(xlabel="bits in an image's file, header included", ylabel=axis_labels[metric], xlim=(0, None))
        axes.grid(alpha=0.3)
    legend = figure.legend(handles, [""] * len(handles), loc="outside lower center", ncols=3, frameon=False)
    for text, name in zip(legend.get_texts(), [*(row["name"] for row in [*models, *unsized]), *codecs], strict=False):
        text.set(text=name.encode(errors="replace").decode(), parse_math=False)  # names may contain $ or start with _
    figure.suptitle(title)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=PLOT_DPI, metadata={"Software": SOFTWARE})
    return buffer.getvalue()


def plot_code_usage(counts: Mapping[str, Tensor]) -> Image.Image:
    """Plot the histogram [N] of each codebook, sorted by descending count."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=PLOT_DPI)
    axes = figure.add_axes((0.11, 0.14, 0.86, 0.82))
    for name, histogram in counts.items():
        values = np.sort(histogram.numpy())[::-1]
        label = f"{name}: {np.count_nonzero(values):,} of {len(values):,} used"
        (line,) = axes.step(np.arange(len(values) + 1), [*values, values[-1]], where="post", label=label)
        axes.hlines(values.mean(), 0, len(values), line.get_color(), ":", linewidth=1)
    axes.set_yscale("symlog", linthresh=1, linscale=0.4)  # so that unused codes are visible at zero
    axes.set(xlabel="codes by decreasing usage (dotted: uniform)", ylabel="count", xmargin=0)
    axes.set_ylim(0, 2 * max(1, *(int(histogram.max()) for histogram in counts.values())))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", fontsize="small", ncols=1 + len(counts) // 6)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
