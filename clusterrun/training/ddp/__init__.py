"""What the ranks do together: the process group, DistributedDataParallel and the messages of each step."""
