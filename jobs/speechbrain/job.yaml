# An unmodified SpeechBrain recipe. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2 vars.backend=nccl
#
# It needs no `batch` or `resume`: the integration attaches by itself, cuts the batches and finds the checkpoint.
name: speechbrain
command: >-
  python train.py hparams.yaml --output_folder {run_dir}/exp --distributed_backend {backend} --noprogressbar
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
