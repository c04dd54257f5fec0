"""What the Elastic, Managed and Trainer loops share.

- `step_boundary`: how ranks agree between two steps to stop, to save and to change settings.
- `settings`: the settings that the operator tunes, and how they divide a step.
- `saving`: a rank's part in the checkpoints of the Elastic and Managed loops.
- `snapshots`: when the Managed and Trainer loops take a snapshot in memory, and resume from one.
- `default_group`: collectives on the script's own process group.
- `steps`: the iterator behind `run.steps()`, which saves when a script leaves its loop early.
- `loop_exit`: how that iterator tells a `break` from an exception.
"""
