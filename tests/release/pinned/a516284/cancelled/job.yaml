batch:
  size: 8
command: python looping.py
resources:
  tasks_per_node: 2
