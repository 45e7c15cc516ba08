"""What the supervisor needs to check a restart: the checkpoints that the program reads and writes, and its batches."""
