"""This machine as a backend, for `--local`."""
