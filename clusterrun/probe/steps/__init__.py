"""Where the program is in its training: hooks in its torch that count steps, batches and epochs."""
