"""What goes wrong without leaving a word in the log: a swallowed out-of-memory error, a silent exit."""
