#!/bin/bash
#SBATCH --job-name=job-8spa
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --time=00:30:00
#SBATCH --chdir=@FOLDER@/run
#SBATCH --output=slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue

# Written by clusterrun. This script runs on the first of 2 nodes, and the others inherit its environment.
# The supervisor starts 1 copy of this command on each:
#   python counting.py

cd @FOLDER@ || exit

export CLUSTERRUN_WORKDIR="$PWD"
cd @FOLDER@/run || exit
exec @PYTHON@ -E -m clusterrun.watchdog @FOLDER@/run
