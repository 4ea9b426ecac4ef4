"""Compile the Triton kernels for sm_80 and sm_90, which needs no GPU, and print their resource usage as JSON."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from gaussiantoken.ops.pursuit import triton_kernels as pursuit_kernels
from gaussiantoken.ops.splat import triton_kernels as splat_kernels

SIZE_ARGUMENTS = ("count", "channels", "height", "width", "shape_count", "code_count", "radius", "max_count")
SIZE_ARGUMENTS += ("bin_stride",)
INDEX_ARGUMENTS = ("counts", "radii", "atoms", "indices", "bin_starts")
SEARCH_CONSTANTS = pursuit_kernels.BLOCK_SIZES | {"CANDIDATES": 4, "BLOCK_C": 4, "BLOCK_D": 16, "BLOCK_X": 32}
# Each kernel's constexpr arguments and launch options.
KERNELS = [
    *(
        (splat_kernels.forward_kernel, splat_kernels.BLOCK_SIZES | bins, splat_kernels.LAUNCH_OPTIONS["forward_kernel"])
        for bins in ({"LEVEL_COUNT": 0, "bin_starts": None}, {"LEVEL_COUNT": 8})
    ),
    (splat_kernels.backward_kernel, splat_kernels.BLOCK_SIZES, splat_kernels.LAUNCH_OPTIONS["backward_kernel"]),
    (pursuit_kernels.search_kernel, SEARCH_CONSTANTS, pursuit_kernels.LAUNCH_OPTIONS),
]


def measure_kernel(kernel: Any, constants: dict, options: dict, capability: int, unit_sizes: bool) -> dict[str, Any]:
    # At launch Triton turns an integer argument of 1 into a constant, which compiles to a different kernel.
    constants = constants | {name: 1 for name in kernel.arg_names if unit_sizes and name in SIZE_ARGUMENTS}
    types = dict.fromkeys(SIZE_ARGUMENTS, "i32") | dict.fromkeys(INDEX_ARGUMENTS, "*i64")
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=target, options=options)
    with tempfile.TemporaryDirectory() as directory:
        architecture = re.findall(r"\.target (\w+)", compiled.asm["ptx"])[0]
        Path(directory, "kernel.ptx").write_text(compiled.asm["ptx"])
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={architecture}", "kernel.ptx"]
        usage = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    return {
        "kernel": kernel.__name__,
        "architecture": f"sm_{capability}",
        "unit_sizes": unit_sizes,
        "registers": int(re.findall(r"Used (\d+) registers", usage)[0]),
        "spilled_bytes": sum(map(int, re.findall(r"(\d+) bytes spill stores", usage))),
        "atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
    }


if __name__ == "__main__":
    cases = ((80, False), (90, False), (90, True))
    print(json.dumps([measure_kernel(*kernel, *case) for kernel in KERNELS for case in cases], indent=2))
