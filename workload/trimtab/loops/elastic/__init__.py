"""The Elastic loop: Trimtab owns the step, so that a lost worker costs no restart and no step.

One step, from the top:

- `run`: `join()`, and the loop that offers steps. Start here.
- `step`: one try at a step: micro-batches, backward passes, the commit, or a retry.
- `manager`: the vote that commits a step, and what the ranks do about its result.
- `vote`: that vote's fields, and its all-reduce.
- `replica`: this worker's copy of the state, and the optimizer's update.
- `rollback`: undoing what a script did in a step that was not committed.

When the group changes:

- `membership`: joining a group, losing it, standing by and exiting.
- `rendezvous`: forming the group that a Plan describes.
- `state_sync`: finding the best state in a new group.
- `transfer`: copying that state. `membership` then moves its tensor-parallel shards.

Beside the step:

- `shares`: which samples each replica takes.
- `streams`: which streams it reads, and how they change hands.
- `settings` and `activation_checkpointing`: what the operator tunes in this loop alone.
- `saving`: checkpoints in a group that may break.
- `evaluation`: calls between steps that need other workers.

Rare events, such as a new group, a retry or a save, are logged at INFO, and nothing is logged for
an ordinary step. Trimtab adds no handler, so they show only if the script asks for them, as with
`logging.basicConfig(level=logging.INFO)`.
"""
