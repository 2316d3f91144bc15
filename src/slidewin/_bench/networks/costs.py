"""The network-costs suite: the first call, new image sizes, and memory. Each figure comes from a fresh process."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence

from slidewin._bench import probes
from slidewin._bench.networks import cost_probes
from slidewin._bench.networks.cases import FIRST_CALL, NEW_SIZES, PACKED, PEER_TITLES, SETUP, WEIGHTS, NetworkCase
from slidewin._bench.results import OURS, Row, described

SIZE_COUNTS = (0, 100, 500, 1000)
"""Resident memory is read after so many distinct sizes."""

# Freed tensors go back to the system, page by page, so that resident memory is what is in use.
_EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "0"}


def measure_cost(case: NetworkCase, peer_names: Sequence[str], threads: int) -> Row:
    row = case.row()
    request = f"{case.model} {case.batch}"
    first_call = cost_probes.first_step if case.trains else cost_probes.first_call
    sides = (OURS, "torch") if "torch" in peer_names else (OURS,)
    if case.cost == FIRST_CALL:
        row.seconds[OURS] = _with_empty_caches(first_call, f"{request} {OURS}", threads)
        try:
            if "compile" in peer_names:
                row.seconds["compile"] = _with_empty_caches(first_call, f"{request} compile", threads)
        except RuntimeError as error:
            row.notes[PEER_TITLES["compile"]] = described(error)
    elif case.cost == NEW_SIZES:
        sizes = probes.run(cost_probes.new_sizes, f"{request} {' '.join(map(str, SIZE_COUNTS))}", threads)
        row.seconds, row.memory, row.graphs = sizes["seconds"], sizes["memory"], sizes["graphs"]
    elif case.trains:
        for side in sides:
            use = probes.run(cost_probes.peak_memory_of_training, f"{request} {side}", threads, settings=_EXACT_MEMORY)
            row.memory |= {side: use["peak"], f"{side}, {SETUP}": use["setup"]}
    else:
        for side in sides:
            peak = probes.run(cost_probes.peak_memory, f"{request} {side}", threads, settings=_EXACT_MEMORY)
            row.memory |= {side: peak["peak"], WEIGHTS: peak["weights"]}
            row.memory.setdefault(PACKED, peak["packed"])
    return row


def _with_empty_caches(probe: Callable[[str], float], request: str, threads: int) -> float:
    with tempfile.TemporaryDirectory() as empty:
        settings = {"TORCHINDUCTOR_CACHE_DIR": empty, "TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
        return probes.run(probe, request, threads, settings=settings)
