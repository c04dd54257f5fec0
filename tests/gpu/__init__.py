"""`make test-gpu`: the product on a GPU, or on `tests.standin`. See docs/develop/gpu.md.

`__main__` is the command, and `catalog` lists its `checks`. `environment` makes the Python that
they run on, `runner` keeps each within its time, and `record` writes down what came of them.
These use only the standard library.
"""
