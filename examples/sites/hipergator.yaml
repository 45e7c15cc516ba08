# HiPerGator (Florida): a job that leaves its GPUs idle is ended, and its account suspended.
# Drawn from the site's scheduler policy, and not run there. Confirm it with `clusterrun cluster check`.
# That names no partition and no length of time. Take the partitions from `clusterrun cluster discover`, and set
# max_idle below the site's own bound. GPU jobs may not use a burst QOS, which is left to SLURM.
policy: {max_idle: 30m}
