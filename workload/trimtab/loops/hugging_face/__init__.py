"""Trimtab inside Hugging Face's Trainer. No module here imports transformers.

- `run`: `manage_trainer()`. Start here.
- `loop`: the wrappers around the Trainer's methods, and what happens between two steps.
- `shaping`: how much of the Trainer's data path Trimtab can take over.
- `trial`: a test of the loss, on which that decision depends.
- `overrides`: the part of that test for a Trainer's own `compute_loss` and `training_step`.
- `attributes`: what a subclass or a script has added to the Trainer.
- `feed`: the Trainer's order of samples, and the loader that keeps it at any size.
- `draws`: the random generators of the ranks that a smaller job stands in for.
- `saving`: saving through the Trainer's own code.
- `starting`: which run a Trainer is, and which checkpoint it starts from.
- `snapshots`: taking snapshots in memory, and starting from one.
- `capturing`: what such a snapshot holds, and which Trainers can take none.
- `evaluations`: the evaluations that a resume would repeat or skip.
- `folders`: the Trainer's checkpoint folders, and the seal that makes one complete.
"""
