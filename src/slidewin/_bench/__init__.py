"""The benchmark: cases, peers, timing and reports. docs/benchmark.md describes the method."""
