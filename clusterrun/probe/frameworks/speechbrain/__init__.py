"""SpeechBrain. A Brain has no callbacks, and recipes override its public hooks, so its methods are wrapped."""
