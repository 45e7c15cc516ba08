command: python -m clusterrun.training.speechbrain frameworks.py
launch: self # one process, which none of the frameworks takes for a rank
env: {HF_HUB_OFFLINE: 1}
batch: {size: 8}
checkpoint: {every: 2 steps}
