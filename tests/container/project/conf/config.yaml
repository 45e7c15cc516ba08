batch_size: 8
steps: 300
slow_seconds: 0.3 # a step of the first attempt, so that it meets the time limit
oom_step: 250
