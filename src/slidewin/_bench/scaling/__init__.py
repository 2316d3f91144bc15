"""The scaling suite. It times the threads that the machine has, and simulates those that it lacks.

`stopwatch.py` measures each task on one core, `simulation.py` replays the tasks on many, and `jobs.py` directs both.
The first two reach into the runtime, so they are imported only when the suite runs.
"""
