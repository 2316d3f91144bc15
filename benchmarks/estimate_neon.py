"""Prints llvm-mca's cycles on a Neoverse N1 for the hot blocks of three NEON kernels. It runs on any host.

It needs llvm-mca 19 or later: older ones model an N1 as a Cortex-A57.
"""

import re
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock, patch

import numpy as np

import slidewin
from slidewin._arrays import ndarrays
from slidewin._core.program import Program
from slidewin._cpu import lowering
from slidewin._cpu.dense import forward
from slidewin._runtime import compiler
from slidewin._runtime.machine import TARGETS

ITERATIONS = 200
MCA = sys.argv[1] if len(sys.argv) > 1 else "llvm-mca-19"


def cycles(assembly: str) -> float:
    command = [MCA, "-mtriple=aarch64", "-mcpu=neoverse-n1", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input=assembly, capture_output=True, text=True, check=True).stdout
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / ITERATIONS


def show_blocks(program: Program) -> Mock:
    """Stands in for what would compile and run a program of one launch."""
    ((plan, _),) = program.launches
    source, arguments = compiler.Source(plan.target, plan.generator, plan.schedule, ""), plan.arguments
    if plan.generator is forward.correlate:
        print(f"  tiles of {source.schedule.micro.rows} x {source.schedule.micro.widths[0]} vectors")
    else:
        print(f"  blocks of {source.schedule[0].height} vectors")
    assembly = compiler.target_machine(source.target).emit_assembly(compiler.build_module(source, arguments))
    for block in re.split(r"\.LBB\w+:|\n\s*(?:b\.?\w*|[ct]bn?z)\s[^\n]*\.LBB\w+", re.sub(r"\s*//.*", "", assembly)):
        counts = Counter(re.findall(r"^\s*(fmax|fmla|(?:ldr|str)(?=\sq))", block, re.MULTILINE))
        if counts.total() >= 7:
            print(f"  {cycles(block + chr(10)):5.1f} cycles: {dict(counts)}")
    return Mock(nbytes=0)


def zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)


CALLS = {
    "max 3x3x3, channels-first": lambda: slidewin.max_pool(zeros(1, 192, 40, 28, 28), 3, 1, 1),
    "max 3x3x3, channels-last": lambda: slidewin.max_pool(zeros(1, 40, 28, 28, 192), 3, 1, 1, channel_axis=-1),
    "depthwise 3x3, channels-first": lambda: slidewin.depthwise_conv(
        zeros(16, 64, 112, 112), zeros(64, 1, 3, 3), padding=1
    ),
    "depthwise 3x3, channels-last": lambda: slidewin.depthwise_conv(
        zeros(16, 112, 112, 64), zeros(64, 1, 3, 3), padding=1, channel_axis=-1
    ),
    "dense 3x3, channels-last": lambda: slidewin.conv(
        zeros(1, 28, 28, 128), zeros(128, 128, 3, 3), padding=1, channel_axis=-1
    ),
}

with patch.object(lowering, "host_target", lambda: TARGETS["neon"]), patch.object(ndarrays, "link", show_blocks):
    for name, call in CALLS.items():
        print(name)
        call()
