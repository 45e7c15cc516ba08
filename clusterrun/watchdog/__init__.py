"""The supervisor's process. It gathers what the rules need, journals their decisions, and carries them out."""
