"""Side-by-side measurements. Each figure is a ratio within one run, or a size."""
