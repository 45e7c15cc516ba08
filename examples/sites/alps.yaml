# Alps (CSCS), here its Clariden cluster: a task and a GPU for each rank, and NCCL over Slingshot.
# Drawn from CSCS's documentation, and not run there. Confirm it with `clusterrun cluster check`.
default_partition: normal

require: [account]
gpu_request: gpus-per-task
limits: {gpus_per_node: 4}
defaults: {gpus_per_node: 4}
env: {NCCL_NET: AWS Libfabric}
setup: [export TRITON_CACHE_DIR=/dev/shm/$USER/triton]

partitions:
  normal:
    limits: {time: 12h}
  low:
    limits: {time: 24h}
