"""Taking a thread's stack, and telling whose code it is in and what that is doing."""
