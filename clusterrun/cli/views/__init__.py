"""Runs and clusters as text for a terminal."""
