# The same recipe with --data_parallel_backend: one process drives all the GPUs of one node. It needs a GPU.
name: speechbrain-dp
command: >-
  python train.py hparams.yaml --data_parallel_backend --batch_size 32 --output_folder {run_dir}/exp --noprogressbar
  --data_folder {data} --number_of_epochs {epochs} --num_workers {workers}
launch: self          # SpeechBrain refuses this backend where RANK is set
vars:
  data: bundled
  epochs: 10
  workers: 0
resources:
  gpus_per_node: 2
  tasks_per_node: 1
  cpus_per_task: 4
  time: 1h
