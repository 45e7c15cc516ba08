# Puhti (CSC): GPUs are asked for with their type. For Mahti, write a100 and its own partitions.
# Drawn from CSC's user guide, and not run there. Confirm it with `clusterrun cluster check`.
# A job gets a local disk, in $LOCAL_SCRATCH, with `sbatch: {gres: "nvme:100"}`.
default_partition: gpu

require: [account]
gpu_types: [v100]
defaults: {gpu_type: v100}

partitions:
  gpu:
    limits: {time: 3d}
  gputest:
    limits: {time: 15m}
