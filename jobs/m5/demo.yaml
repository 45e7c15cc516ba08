# job.yaml with a silent out-of-memory hang, which staged.py sets up.
name: demo
command: >-
  python staged.py --data {data} --epochs {epochs} --report-every {report_every}
  --cap-from-step {cap_from_step} --clips-that-fit 12
vars:
  data: bundled
  epochs: 20
  report_every: 2
  cap_from_step: 88
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2
batch:
  size: 16
  min: 2
checkpoint: {every: never}   # so that all that is kept is the rescue's work
