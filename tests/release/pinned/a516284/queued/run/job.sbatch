#!/bin/bash
# SITE shebang
#SBATCH --job-name=queued-w5q2
#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:fake:1
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2G
#SBATCH --time=00:30:00
#SBATCH --chdir=@FOLDER@/run
#SBATCH --output=slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --mail-type=FAIL
#SBATCH --account=speech
# SITE directives speech
#SBATCH --comment="SITE queued"

# Written by clusterrun. # SITE layout 2 1 16 gpu

#   python telling.py {batch_size} {accumulation} {run_dir} {attempt} {node_rank} {note} {resume_args} last

cd @FOLDER@ || exit

module() { :; } # SITE modules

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

#   SITE before_setup queued-w5q2
module load cuda || true
export FROM_SETUP=yes
export SITE_RUN=@FOLDER@/run SITE_NOTE='it'"'"'s two words'

set +aeu
trap - ERR

export CLUSTERRUN_WORKDIR="$PWD"
cd @FOLDER@/run || exit
# SITE launch
exec @PYTHON@ -E -m clusterrun.watchdog @FOLDER@/run

