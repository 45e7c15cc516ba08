"""Bash as text: its quoting, its statements, and the placeholders in a command."""
