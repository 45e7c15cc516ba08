# Frontier (OLCF): whole nodes, no GPU directive, and a time limit that grows with the job.
# Drawn from OLCF's user guide, and not run there. Confirm it with `clusterrun cluster check`.
default_partition: small

require: [account, time]
gpu_request: none
memory_request: none
limits: {gpus_per_node: 8}
defaults: {gpus_per_node: 8}
env: {NCCL_SOCKET_IFNAME: "hsn0,hsn1,hsn2,hsn3"}
template: frontier.sbatch.j2

partitions:
  small:
    slurm_partition: batch
    limits: {nodes: 91, time: 2h}
  medium:
    slurm_partition: batch
    limits: {min_nodes: 92, nodes: 183, time: 6h}
  large:
    slurm_partition: batch
    limits: {min_nodes: 184, time: 12h}
  extended:
    limits: {nodes: 64, time: 24h}
  debug:
    description: no job may follow another
    slurm_partition: batch
    sbatch: {qos: debug}
    forbid: [dependency]
    policy: {routes: [relaunch]}
