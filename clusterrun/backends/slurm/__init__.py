"""SLURM as a backend. No other code calls a SLURM command."""
