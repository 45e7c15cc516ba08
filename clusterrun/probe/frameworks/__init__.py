"""The integrations with SpeechBrain, Lightning and the Hugging Face Trainer.

`attaching.py` hooks into a framework when the program imports it. Each framework's package then follows one training
(a "fit") from its start to its end, and tells an `Integration` what happens. That is where the ranks agree to save or
stop. It draws on `saving/` for the rescue and the resume, `cutting/` for smaller batches, and `rest_of_epoch.py` for
the place in the data. Beyond `attaching.py`, these modules import the program's torch.
"""
