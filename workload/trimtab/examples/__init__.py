"""Training scripts that the demo, the benchmarks and the docs share."""
