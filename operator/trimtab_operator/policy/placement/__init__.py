"""Which pods and workers train, and in which replicas.

For an Elastic job, called by `recovery.regroup`:

group          the current group, as the stored Plan and the reports show it
membership     the next group without tensor parallelism, and when growing pays
replicas       the next group with tensor parallelism
partitioning   the two searches behind `replicas`
step_time      how long a step takes on given replicas
excluded_gpus  the GPUs that a tensor-parallel job does without
constraints    specs and placements under which tensor parallelism cannot work

For a job that restarts, called by `job.starting`:

mirrors        the pods that hold its snapshots
sizes          the numbers of pods on which its script cannot run

A worker slot is a pod and a local rank. A replica's width is its tensor-parallel degree.
"""
