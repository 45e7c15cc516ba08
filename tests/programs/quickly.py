"""Import this before torch. Garbage collection takes a quarter of that import, and most of the interpreter's exit."""

import gc

gc.disable()
import torch  # noqa: E402
import torch._dynamo  # noqa: E402, F401 (every optimizer imports it)

gc.freeze()
gc.enable()
gc.set_threshold(700)  # the default, which support/startup has raised
