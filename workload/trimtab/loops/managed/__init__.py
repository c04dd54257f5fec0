"""The Managed loop: Trimtab's loader and checkpoints, in the script's own loop, on any mesh.

- `run`: `manage()`, and what happens between two steps. Start here.
- `step`: one step's micro-batches, and the scaling of their losses.
- `feed`: which micro-batch each replica runs in each pass, and with which seed.
- `streams`: the same, where each replica can read only its own streams.
- `pipeline`: what a step must know of a pipeline's schedule.
- `saving`: resuming and saving.
- `hooks`: the hooks that time a pass and sample the gradient noise.
"""
