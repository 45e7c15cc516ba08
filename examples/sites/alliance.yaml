# Digital Research Alliance of Canada: jobs name no partition, and must give a time limit.
# Drawn from the Alliance's documentation and Mila's guide to it, and not run there. Confirm it with `clusterrun cluster check`.
partitions:
  any:
    description: the scheduler chooses
    slurm_partition: null
    limits: {time: 7d}
    require: [time, account]
    forbid: [partition]
    sbatch: {mem-per-cpu: 4G} # the site's own default, 256M, is too little for PyTorch

runs_dir: $SCRATCH/clusterrun
