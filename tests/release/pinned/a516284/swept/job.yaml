batch:
  size: 8
command: python counting.py
watchdog:
  step_timeout: 2s
