# A program of icefall's shape. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2
name: icefall
command: >-
  python train.py --world-size "$CLUSTERRUN_WORLD_SIZE" --gpus "$CLUSTERRUN_GPUS_PER_NODE"
  --max-duration {batch_size} --exp-dir {run_dir}/exp --data {data} --num-epochs {epochs} --num-workers {workers}
launch: self          # it spawns its own ranks; with RANK set, lhotse would give them all the same data
vars:
  data: bundled       # or a folder: Google Speech Commands, or the Free Spoken Digit Dataset
  epochs: 10
  workers: 0          # loader processes for each rank
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2   # the ranks that it spawns; remove this to get one for each GPU
  time: 1h
batch:
  size: 8             # seconds of audio on each rank
  min: 2              # the longest recording must fit
  allow_effective_change: true   # it can't accumulate, so a shrink HALVES THE EFFECTIVE BATCH; false stops instead
resume:               # by epoch: --start-batch would bring back the sampler's old --max-duration
  glob: "{run_dir}/exp/epoch-*.pt"
  args: --start-epoch {checkpoint_number_next}
