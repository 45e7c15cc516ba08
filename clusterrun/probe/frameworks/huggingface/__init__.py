"""The Hugging Face Trainer. Its methods are wrapped, since no callback hears of a save, an error or a batch."""
