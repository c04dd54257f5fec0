"""The agent's side of snapshots: memory that outlives the workers, and its mirror on another node.

The agent knows nothing of what a part holds, and decides nothing but whether it fits.

- `service`: what `Supervisor` runs. It answers the pod's workers and other pods. Start here.
- `store`: the parts that this pod holds, each in a memfd.
- `budget`: how much memory the pod can spare.
"""
