#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=1-00:00
#SBATCH -A speech

GPUS=4
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export OMP_NUM_THREADS=2
if [ -d .venv ]; then
    source .venv/bin/activate
fi
srun --cpu-bind=none torchrun --nnodes 2 --nproc_per_node=$GPUS \
    --rdzv_endpoint "$MASTER_ADDR:29500" \
    train.py --lr 3e-4 --name "long run"
