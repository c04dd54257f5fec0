"""A worker's side of snapshots in memory. `runtime.snapshots` decides when, and calls these.

- `writing`: copy a rank's part into the memory that its agent lends, and have it mirrored.
- `index`: what a part holds where, with checksums.
- `choosing`: which pod mirrors which, and which snapshot a restarted job resumes from.
- `reading`: load one, from whichever pods hold its parts.

Nothing here is stored beyond the life of a job's pods, which all run one release. So this is no
format that a later release must read.
"""
