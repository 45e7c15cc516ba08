# Start it with `clusterrun submit job.yaml`; add --local to try it on this machine. Only `command` is required.
command: python train.py --batch-size {batch_size} --accumulation {accumulation}
snapshot: true        # every attempt runs the code as it is at submit, so you can go on editing
batch:
  size: 32            # when memory runs out, this halves and {accumulation} doubles
resources:
  gpus_per_node: 1    # the command runs once for each GPU, as under torchrun
  cpus_per_task: 4    # for each GPU; SLURM's default of one leaves none for loading data
  time: 4h            # for each allocation; a run that advances goes on in another

# setup: [module load cuda, source .venv/bin/activate]
# resume: {glob: "checkpoints/*.pt", args: "--resume {checkpoint}"}
# notify: mail -s "$CLUSTERRUN_TITLE" me@example.org
