"""The benchmark. docs/benchmark.md describes its method.

A suite (`suites.py`) lists cases, and turns each into jobs (`job.py`). A job has the rows of results to fill in, a
function that checks our result and yields the contenders, and a measure that times them (`timing.py`). `runner.py` runs
every suite alike, and `report.py` makes tables of the rows.

`--against` runs this package on top of another version of slidewin. So it imports only slidewin's public names, and
looks up the newer ones only when it calls them.
"""
