batch:
  size: 8
command: python counting.py
notify:
  command: 'false'
  'on': recovery
watchdog:
  step_timeout: 2s
