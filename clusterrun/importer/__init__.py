"""`import`: from an sbatch script to a job file."""
