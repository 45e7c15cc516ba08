"""Which samples make each step, and how they are loaded."""
