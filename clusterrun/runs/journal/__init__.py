"""The journal of a run, and the status that is read from it."""
