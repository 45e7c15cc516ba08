"""The node's GPUs, as their drivers report them."""
