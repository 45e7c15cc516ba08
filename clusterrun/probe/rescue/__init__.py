"""The checkpoint during a hang, as `Loop` and the framework integrations share it. These modules import torch."""
