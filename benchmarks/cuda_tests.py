"""Run the tests that need a GPU."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.timing import BenchmarkContext


def run_cuda_tests(context: BenchmarkContext) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda"]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    print(process.stdout, process.stderr, file=sys.stderr)
    return {"failed": process.returncode != 0, "summary": (process.stdout.strip().splitlines() or [process.stderr])[-1]}
