"""The files through which a live attempt's supervisor, workers and viewers talk."""
