"""The checks. `tests.gpu` runs each in a pytest of its own; a plain `pytest` collects none.

A process that has opened a GPU cannot fork ranks, so a check launches its `ranks` first.
"""
