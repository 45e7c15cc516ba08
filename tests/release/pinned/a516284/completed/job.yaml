batch:
  size: 8
command: python looping.py
resources:
  tasks_per_node: 2
watchdog:
  step_timeout: 5s
