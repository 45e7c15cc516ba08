"""Lightning. In a run the integration attaches by itself; `Callback()` among the Trainer's asks for it by name."""

from __future__ import annotations

import lightning.pytorch as pl

from clusterrun.probe.frameworks.lightning import attachment

# On import, since a rank that Lightning spawns gets the callback by unpickling. Outside a run, the hook does nothing.
attachment.install(pl.Trainer.__module__)


class Callback(pl.Callback):  # type: ignore[misc]
    """Attaches even under `attach: none`, and gives the Trainer the job's accumulation. Outside a run, does nothing."""

    _clusterrun_asked = True
