"""Whether a job has stalled: who waits for whom, for how long it may, and the last check before it is called hung."""
