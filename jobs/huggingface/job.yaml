# An unmodified program for the Trainer. As it stands, this runs anywhere: two ranks on the CPU, on bundled digits.
#   clusterrun submit job.yaml vars.data=/data/speech_commands resources.gpus_per_node=2 vars.use_cpu=false
#
# It needs no `batch` or `resume`: the integration attaches by itself, cuts the batches and finds the checkpoint.
name: huggingface
command: >-
  python train.py --output_dir {run_dir}/exp --save_steps {save_steps} --save_total_limit 3
  --per_device_train_batch_size 16 --per_device_eval_batch_size 16
  --data {data} --num_train_epochs {epochs} --dataloader_num_workers {workers} --use_cpu {use_cpu}
  --learning_rate 0.003 --eval_strategy epoch --logging_strategy epoch --disable_tqdm true --report_to none
vars:
  data: bundled       # or a folder: Google Speech Commands, or the Free Spoken Digit Dataset
  epochs: 30
  save_steps: 50
  workers: 0          # loader processes for each rank
  use_cpu: true       # without a GPU, the ranks find one another only if this is set
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2   # remove this to get one rank for each GPU
  time: 1h
