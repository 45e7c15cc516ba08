"""Checkpoints that one rank writes alone, and which checkpoint a restarted fit goes on from."""
