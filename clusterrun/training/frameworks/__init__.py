"""What the integrations with SpeechBrain, Lightning and the Hugging Face Trainer share."""
