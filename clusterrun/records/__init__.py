"""The values that the rules decide on and that the run directory stores. They do no I/O."""
