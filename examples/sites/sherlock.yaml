# Sherlock (Stanford): the gpu partition refuses a job without a GPU, and the type is a constraint.
# Drawn from Sherlock's documentation, and not run there. Confirm it with `clusterrun cluster check`.
# The two types are examples of its GPU_SKU and GPU_MEM features.
default_partition: gpu

gpu_request: gpus-per-node
gpu_type_request: constraint
gpu_types: {v100: "GPU_SKU:V100_SXM2", 32gb: "GPU_MEM:32GB"}

partitions:
  gpu:
    limits: {min_gpus_per_node: 1}
  owners:
    description: requeued when a node's owner needs it
  normal:
    limits: {time: 2d}
  long:
    slurm_partition: normal
    sbatch: {qos: long}
    limits: {time: 7d}
