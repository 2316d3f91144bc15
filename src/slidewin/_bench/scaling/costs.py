"""What the simulation assumes, and the names under which the suite stores its figures."""

from __future__ import annotations

TRANSFER = 70e-9
"""A cache line takes so many seconds from core to core. Contended atomic operations take that long each, in turn."""
WAKE_UP = 1.5e-6
"""A spinning team takes so long to start, and then a transfer more for each thread."""
SPIN = 40e-9
SIMULATED_THREADS = (4, 8, 12, 16, 20, 28, 32, 64)
LEAST_SECONDS = 0.5e-3
"""A layer's program counts toward the means if it takes so long on one thread."""

PROGRAM, SIMULATED, ATOMICS = "program", "simulated", "atomics"
"""In a row's `scaling`, these name the time in our machine code, the same simulated, and the simulation's count of
atomic operations for each thread and launch, besides those that claim a task."""

CAVEAT = (
    "Simulated: each task is timed on one core and replayed under the real claiming rule, with "
    f"{TRANSFER * 1e9:.0f} ns for a contended atomic and {WAKE_UP * 1e6:g} µs for a wake-up. "
    "That leaves out memory bandwidth, the movement of data between cores, and Python"
)
