"""Every decision, as pure functions of records. Nothing here reads a file, a clock or a process."""
