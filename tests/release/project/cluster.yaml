# Every cluster key but the two folders, which must be absolute paths.
default_partition: main
require: [account]
policy: {max_attempts: 20, max_retries: 5, routes: [relaunch, requeue, resubmit], max_idle: 2h}
signatures:
  - {cause: storage, pattern: "LustreError: .* evicted"}
partitions:
  main:
    slurm_partition: gpu
    description: Three nodes
    limits: {time: 12h, nodes: 3, min_nodes: 1, gpus_per_node: 4, min_gpus_per_node: 1, cpus_per_node: 16, memory: 60G}
    defaults: {nodes: 1, gpus_per_node: 1, gpu_type: test, tasks_per_node: 1, cpus_per_task: 1, memory: 2G, time: 1h}
    gpu_request: gres
    gpu_types: {test: fake}
    gpu_type_request: name
    memory_request: mem-per-cpu
    sbatch: {mail-type: FAIL}
    setup: [module load cuda || true]
    env: {FROM_SITE: "yes"}
    srun_args: [--cpu-bind=none]
    master_addr: "{node}"
    template: site.sbatch.j2
