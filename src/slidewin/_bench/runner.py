"""A run from start to finish: the process's settings, each measurement with its progress, and the results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.util import find_spec

import slidewin
from slidewin._bench import machine, peers
from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.results import OURS, Results, Row
from slidewin._bench.suites import Choice, Job
from slidewin._bench.table import figure


def run(choice: Choice, jobs: Sequence[Job], command: str) -> Results:
    if choice.device == "cuda":
        from slidewin._bench import gpu

        gpu.prepare()
    else:
        slidewin.set_num_threads(choice.threads)
    if choice.device == "cpu" and choice.suite != "startup":
        import torch

        torch.set_num_threads(choice.threads)
    rows = []
    for number, job in enumerate(jobs, start=1):
        print(f"[{number}/{len(jobs)}] {job.label}: ", end="", file=sys.stderr, flush=True)
        measured = job.measure()
        print("; ".join(map(_progress, measured)) or "left to PyTorch", file=sys.stderr, flush=True)
        rows += measured
        if choice.device == "cuda":
            gpu.release()
    versions = {"slidewin": slidewin.__version__}
    if choice.suite in NETWORK_SUITES:
        versions["PyTorch"] = peers.version("torch")
        versions |= {name: machine.package_version(name) for name in ("torchvision", "timm") if find_spec(name)}
    for name, peer in peers.PEERS.items():
        if name not in ("compile", "copying") and any(name in row.seconds for row in rows):
            versions[peer.title] = peers.version(name)
    if choice.device == "cuda":
        versions["Triton"] = machine.package_version("triton")
    return Results(choice.suite, command, machine.hardware(choice.device, choice.threads), versions, rows)


def _progress(row: Row) -> str:
    if row.failed:
        return f"FAILED, {row.notes[OURS]}"
    if OURS in row.memory:
        return f"{row.memory[OURS] / 2**20:.1f} MB"
    floor = f", {figure(row.in_place / row.floor)}x the floor" if row.bytes else ""
    lead = f", lead {figure(row.lead)}x" if row.lead else ""
    return f"{row.dtype} {figure(row.seconds[OURS] * 1e3)} ms{floor}{lead}".lstrip()
