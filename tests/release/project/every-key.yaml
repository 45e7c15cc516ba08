# Every job key, and every placeholder.
name: queued
command: python telling.py {batch_size} {accumulation} {run_dir} {attempt} {node_rank} {note} {resume_args} last
workdir: .
setup: [export FROM_SETUP=yes]
stage: [touch staged]
env: {FROM_JOB: "{note}"}
vars: {note: it's two words}
launch: ranks
resources:
  partition: main
  nodes: 2
  gpus_per_node: 1
  gpu_type: test
  tasks_per_node: 1
  cpus_per_task: 2
  memory: 4G
  time: 30m
sbatch: {account: speech}
batch: {size: 16, scope: global, accumulation: 3, min: 2, allow_effective_change: false}
resume:
  glob: epoch-*.txt
  args: "{checkpoint} {checkpoint_number} {checkpoint_number_next}"
checkpoint: {every: 500 steps, keep: 2, timeout: 1m}
watchdog: {step_timeout: 5m, pause_timeout: 10m, startup_timeout: 20m, busy_timeout: 1h}
recovery: {via: auto, on_hang: restart, max_retries: 2, max_attempts: 10}
notify:
  - command: env | grep -E '^CLUSTERRUN_(EVENT|TITLE|MESSAGE|STATE|RUN_ID|RUN_DIR)=' > notice.new && mv notice.new notice
    on: end
