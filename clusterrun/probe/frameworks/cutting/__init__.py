"""Cuts each batch into parts that go through the model one after another, and add up to the same gradient."""
