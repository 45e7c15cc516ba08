"""From heartbeats and log text to the cause of a hang or a crash."""
