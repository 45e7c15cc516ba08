# Leonardo Booster (CINECA): the default partition has no GPUs, and a QOS changes the limits.
# Drawn from a copy of CINECA's guide and a user's script, and not run there. Confirm it with `clusterrun cluster check`.
default_partition: boost

require: [account]
limits: {gpus_per_node: 4, time: 24h}

partitions:
  boost:
    slurm_partition: boost_usr_prod
  debug:
    slurm_partition: boost_usr_prod
    sbatch: {qos: boost_qos_dbg}
    limits: {time: 30m, nodes: 2}
  long:
    slurm_partition: boost_usr_prod
    sbatch: {qos: boost_qos_lprod}
    limits: {time: 4d}
  big:
    slurm_partition: boost_usr_prod
    sbatch: {qos: boost_qos_bprod}
    limits: {min_nodes: 65, nodes: 256}
