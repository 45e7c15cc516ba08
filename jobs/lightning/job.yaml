# An unmodified Lightning program. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2
# With launch=self, Lightning starts the ranks of each node itself.
#
# It needs no `batch` or `resume`: the integration attaches by itself, cuts the batches and finds the checkpoint.
name: lightning
command: >-
  python train.py --nodes "${SLURM_JOB_NUM_NODES:-1}" --ranks "$CLUSTERRUN_WORLD_SIZE" --gpus "$CLUSTERRUN_GPUS_PER_NODE"
  --out {run_dir}/exp --data {data} --epochs {epochs} --workers {workers}
vars:
  data: bundled       # or a folder: Google Speech Commands, or the Free Spoken Digit Dataset
  epochs: 10
  workers: 0          # loader processes for each rank
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2   # remove this to get one rank for each GPU
  time: 1h
