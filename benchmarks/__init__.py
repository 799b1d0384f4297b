"""Run from the repository's root, as in `python -m benchmarks.cpu`. docs/benchmarks.md has the results."""
