"""What a checkpoint of `Loop` holds, and how it is written, rescued and restored."""
