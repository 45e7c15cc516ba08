# An unmodified Lightning program. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2
# With launch=self, Lightning starts the ranks of each node itself.
#
# train.py saves at the end of each epoch. To save within one, add clusterrun.training.lightning.Callback() to its
# callbacks: Lightning alone, resumed in mid-epoch, REPEATS AND SKIPS data, even at the same batch size.
name: lightning
command: >-
  python train.py --batch_size {batch_size} --accumulate_grad_batches {accumulation}
  --nodes "${SLURM_JOB_NUM_NODES:-1}" --ranks "$CLUSTERRUN_WORLD_SIZE" --gpus "$CLUSTERRUN_GPUS_PER_NODE"
  --out {run_dir}/exp --data {data} --epochs {epochs} --workers {workers}
vars:
  data: bundled       # or a folder: Google Speech Commands, or the Free Spoken Digit Dataset
  epochs: 10
  workers: 0          # loader processes for each rank
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2   # remove this to get one rank for each GPU
  time: 1h
batch: {size: 16}
resume:
  glob: "{run_dir}/exp/epoch=*.ckpt"
  args: --ckpt_path {checkpoint}
