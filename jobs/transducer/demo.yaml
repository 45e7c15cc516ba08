# What `clusterrun demo` runs: job.yaml with a silent out-of-memory hang, which staged.py sets up.
# The longest batch of 8 needs 1,824 MiB, and that of 4 needs 912.
name: demo
command: >-
  python staged.py --data {data} --epochs {epochs} --words-per-epoch {words_per_epoch} --rehearse {rehearse}
  --room-mebibytes {room_mebibytes} --cell-kibibytes {cell_kibibytes}
vars:
  data: bundled
  epochs: 2
  words_per_epoch: 12000
  rehearse: no
  room_mebibytes: 1300
  cell_kibibytes: 1024
env: {OMP_NUM_THREADS: 1}
resources:
  tasks_per_node: 2
batch:
  size: 8
checkpoint: {every: never}   # so that all that is kept is the rescue's work, wherever the fault falls
