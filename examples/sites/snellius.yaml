# Snellius (SURF): the partition chooses the hardware, and an A100 comes with a quarter of its node.
# Drawn from SURF's documentation, and not run there. Confirm it with `clusterrun cluster check`.
default_partition: gpu_a100

partitions:
  gpu_a100:
    limits: {min_gpus_per_node: 1, gpus_per_node: 4, cpus_per_node: 72, memory: 480G}
    defaults: {gpus_per_node: 1}
    sbatch: {cpus-per-gpu: 18, mem-per-gpu: 120G}
  gpu_h100:
