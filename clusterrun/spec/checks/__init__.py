"""What is wrong with a job, or unwise, beyond the type of each key."""
