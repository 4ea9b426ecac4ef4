"""Time data discovery and held-out selection on many files, each measurement in a new process."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from PIL import Image

CLASS_COUNT = 1000
# It runs in each of `checkouts`, which must have these two modules.
SCRIPT = """
import json, re, resource, sys, time
from gaussiantoken.data.discovery import TRAINING, open_source
from gaussiantoken.data.holdout import select_holdout

def read_usage():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    # Not ru_maxrss, which starts at the parent process's peak.
    peak_kilobytes = int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
    return time.perf_counter(), usage.ru_utime + usage.ru_stime, peak_kilobytes / 1024

def subtract_start(usage):
    names = "wall_seconds", "cpu_seconds", "added_peak_megabytes"
    return {name: round(end - begin, 2) for name, end, begin in zip(names, usage, start)}

start = read_usage()
source = open_source(sys.argv[1], TRAINING)
discovered = read_usage()
select_holdout(source)
print(json.dumps({"discovery": subtract_start(discovered), "start_up": subtract_start(read_usage())}))
"""


def measure_discovery(
    directory: str, counts: str = "130000,1300000", checkouts: str = ".", size_count: str = "100000", repeats: str = "3"
) -> dict[str, Any]:
    """Time discovery, and start-up including held-out selection, on trees shaped like ImageNet's.

    Args:
        directory: Where the trees are written, or are reused from. Each file takes one block of the disk.
        counts: The numbers of files, separated by commas.
        checkouts: The source trees to compare, separated by commas.
        size_count: How many different file sizes there are. With 1, the search for copies reads every file.
        repeats: Runs of each measurement. The one with the least CPU time is reported.
    """
    results: dict[str, Any] = {}
    for count in map(int, counts.split(",")):
        tree = _write_tree(Path(directory).absolute() / f"{count}-files-{size_count}-sizes", count, int(size_count))
        runs = [
            (checkout, _run_script(tree, checkout)) for _ in range(int(repeats)) for checkout in checkouts.split(",")
        ]
        results[f"{count} files"] = dict(sorted(runs, key=lambda run: -run[1]["start_up"]["cpu_seconds"]))
    return results


def _run_script(tree: Path, checkout: str) -> dict[str, Any]:
    process = subprocess.run([sys.executable, "-c", SCRIPT, tree], cwd=checkout, check=True, stdout=subprocess.PIPE)
    return json.loads(process.stdout)


def _write_tree(root: Path, count: int, size_count: int) -> Path:
    """Write distinct JPEG files. Sparse padding after the image sets each file's size."""
    if (root / "complete").exists():
        return root
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "JPEG")
    for label in range(CLASS_COUNT):
        class_directory = root / "train" / f"n{label:08d}"
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(label, count, CLASS_COUNT):
            path = class_directory / f"n{label:08d}_{index}.JPEG"
            size = path.write_bytes(image.getvalue() + index.to_bytes(8))
            os.truncate(path, size + index * 7919 % size_count)
    (root / "complete").touch()
    return root
