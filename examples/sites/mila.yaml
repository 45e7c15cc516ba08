# Mila: the partition sets a job's priority and caps its GPUs, which are asked for by task and by type.
# Drawn from Mila's documentation, and not run there. Confirm it with `clusterrun cluster check`.
# Only two GPU types are listed: add the others from `clusterrun cluster discover`.
default_partition: long

gpu_request: gpus-per-task
memory_request: mem-per-gpu
gpu_types: [l40s]

partitions:
  unkillable:
    limits: {gpus: 1, time: 2d}
  main:
    limits: {gpus: 2, time: 5d}
  long:
    description: may be preempted without notice
    limits: {time: 7d}
  long-grace:
    description: 120 s of notice, and no requeue
    limits: {time: 7d}
    policy: {routes: [relaunch, resubmit]}
  short-unkillable:
    limits: {time: 3h}
    gpu_types: [l40s, h100]
