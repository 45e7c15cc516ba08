"""Python imports this at start-up, because the worker puts this folder first on PYTHONPATH."""

import importlib
import os
import sys

_BOOT = os.path.dirname(os.path.abspath(__file__))


def _wait_for_torch() -> None:
    # A private name, so that a clusterrun in the program's own environment stays importable.
    package = type(sys)("_clusterrun_probe")
    package.__path__ = [os.path.dirname(_BOOT)]
    sys.modules[package.__name__] = package

    def begin() -> None:
        try:
            importlib.import_module("_clusterrun_probe.agent").shared_agent().open()
        except Exception as error:
            _say_failed(error)

    after_import = importlib.import_module("_clusterrun_probe.imports").after_import
    after_import("torch", begin)
    after_import("clusterrun", begin)

    if os.environ.get("CLUSTERRUN_ATTACH") == "auto":
        after_import("torch", _attach_to_frameworks)

    after_import("wandb", _keep_one_wandb_run)

    if checkpoint := os.environ.get("CLUSTERRUN_CHECKPOINT_GIVEN"):
        parser = "hydra.core.override_parser.overrides_parser"
        quoting = "_clusterrun_probe.restarts.hydra_paths"
        after_import(parser, lambda: importlib.import_module(quoting).quote_in_parser(parser, checkpoint))


def _attach_to_frameworks() -> None:
    importlib.import_module("_clusterrun_probe.frameworks.attaching").attach_when_imported()


def _keep_one_wandb_run() -> None:
    try:
        importlib.import_module("_clusterrun_probe.restarts.wandb_init").install()
    except Exception as error:
        sys.stderr.write(f"clusterrun: wandb can't be watched ({error!r}), so each attempt begins a new W&B run.\n")


def _serve_the_code() -> None:
    if "CLUSTERRUN_CODE_INDEX" not in os.environ:
        return
    try:
        importlib.import_module("_clusterrun_probe.code.files").install()
    except Exception as error:
        if "CLUSTERRUN_BASH_ENV" in os.environ:  # the run has a snapshot
            sys.stderr.write(
                f"clusterrun: the snapshot can't be read ({error!r}), so this process runs today's code.\n"
            )


def _say_failed(error: Exception) -> None:
    sys.stderr.write("clusterrun: the probe failed (" + repr(error) + "), so hangs in this process go unnoticed.\n")


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT]
    this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


try:
    _wait_for_torch()
except Exception as error:
    _say_failed(error)
_serve_the_code()
_run_the_hidden_sitecustomize()
