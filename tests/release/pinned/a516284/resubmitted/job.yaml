batch:
  size: 8
command: python counting.py
recovery:
  via: resubmit
resources:
  gpus_per_node: 1
  nodes: 2
  time: 30m
watchdog:
  step_timeout: 2s
