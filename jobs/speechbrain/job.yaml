# An unmodified SpeechBrain recipe. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2 vars.backend=nccl
#
# KEEP `-m clusterrun.training.speechbrain`, unless the recipe calls attach(brain) itself. SpeechBrain alone notes its
# place in an epoch as a count of batches, so after a shrink it would train on part of the epoch TWICE.
name: speechbrain
command: >-
  python -m clusterrun.training.speechbrain train.py hparams.yaml
  --batch_size {batch_size} --grad_accumulation_factor {accumulation}
  --output_folder {run_dir}/exp --distributed_backend {backend} --noprogressbar
  --data_folder {data} --number_of_epochs {epochs} --num_workers {workers}
  $([ "$CLUSTERRUN_GPUS_PER_NODE" = 0 ] && echo --device cpu)
vars:
  data: bundled       # or a folder: Google Speech Commands, or the Free Spoken Digit Dataset
  epochs: 10
  workers: 0          # loader processes for each rank
  backend: gloo       # nccl on GPUs
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2   # remove this to get one rank for each GPU
  time: 1h
batch: {size: 16}     # on each rank; with dynamic batching, pass it as --max_batch_length
checkpoint: {every: 15m}
# No `resume`: SpeechBrain finds the newest checkpoint in its output folder.
