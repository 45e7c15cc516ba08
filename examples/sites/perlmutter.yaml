# Perlmutter (NERSC): a QOS chooses the queue, and in the debug queue no job may follow another.
# Drawn from NERSC's policy pages and a tutorial, and not run there. Confirm it with `clusterrun cluster check`.
# Those give no limits: add them from the site's table of queues.
default_partition: regular

gpu_request: gpus-per-task
sbatch: {constraint: gpu}
forbid: [qos] # a job chooses its queue by the entry, and so gets that entry's policy

partitions:
  regular:
    slurm_partition: null
    sbatch: {qos: regular}
  debug:
    slurm_partition: null
    sbatch: {qos: debug}
    forbid: [dependency]
    policy: {routes: [relaunch]}
