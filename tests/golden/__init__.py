"""What earlier releases stored and sent, and whether this one still understands it.

`hack/golden.py` fills a folder of `releases/` by running the other modules of this package on a
release's own code. Those folders are never edited: a test that fails here has found a break.
"""
