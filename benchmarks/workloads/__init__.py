"""The training scripts that the benchmarks start."""
