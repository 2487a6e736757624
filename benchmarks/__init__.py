"""The benchmark suite. Run it with `python -m benchmarks`; docs/benchmarks.md has the method."""
