"""What is done to a run from outside its job: start it, check it against the queue, follow, cancel and resume it."""
