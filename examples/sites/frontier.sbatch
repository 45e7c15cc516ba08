#!/bin/bash
#SBATCH --job-name=asr-7k2q
#SBATCH --partition=batch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --constraint=nvme
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --chdir=/scratch/ada/clusterrun/asr-7k2q
#SBATCH --output=slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --account=speech

# Written by clusterrun. This script runs on the first of 2 nodes, and the others inherit its environment.
# The supervisor starts 4 copies of this command on each:
#   python train.py --batch_size {batch_size} --grad_accumulation_factor {accumulation}

export CLUSTERRUN_RUN_ID=asr-7k2q CLUSTERRUN_RUN_DIR=/scratch/ada/clusterrun/asr-7k2q
cd /home/ada/asr || exit

# A line that fails ends the job. Unlike `set -e`, this overlooks what goes on inside sourced files and functions.
clusterrun_setup_failed() {
  [ "$4" = "$clusterrun_depth" ] || return 0
  local line
  line=$(sed -n "$2p" "$0" 2>/dev/null) || line=$3
  echo "clusterrun: setup failed with status $1 at: ${line:-$3}" >&2
  echo "clusterrun: correct that line, or end it with '|| true' if it may fail." >&2
  exit "$1"
}
clusterrun_depth=${#BASH_SOURCE[@]}
trap 'clusterrun_setup_failed $? $LINENO "$BASH_COMMAND" ${#BASH_SOURCE[@]}' ERR
set -a

# A node's own disk exists only under --constraint=nvme.
export LOCAL_SCRATCH=/mnt/bb/$USER
source ~/venv/bin/activate

set +aeu
trap - ERR

export CLUSTERRUN_WORKDIR="$PWD"
cd /scratch/ada/clusterrun/asr-7k2q || exit
exec SUPERVISOR /scratch/ada/clusterrun/asr-7k2q
