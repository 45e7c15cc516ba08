"""`clusterrun run`: a run that is a guest in a SLURM job which the user has started."""
