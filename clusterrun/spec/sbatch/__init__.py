"""sbatch's options and directives, and the script that a plan becomes."""
