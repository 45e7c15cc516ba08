"""Which of the host's variables reach a container, and whose value wins where the image has one too."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from clusterrun.runs.live.orders import Container

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_FOR_THE_RUNTIME = re.compile(r"(APPTAINER|SINGULARITY)(ENV)?_\w+|ENROOT_\w+|(NVIDIA|MELLANOX)_\w+")
# These name the host's programs and files, or belong to its shell. The image has its own, or does without.
_OF_THE_HOST = re.compile(
    r"PATH|LD_\w+|PYTHON(PATH|HOME|STARTUP|EXECUTABLE)|VIRTUAL_ENV\w*|_?CONDA_\w+|MAMBA_\w+|PYENV_\w+"
    r"|CC|CXX|FC|CPP|CPATH|LIBRARY_PATH|(C|CPLUS)_INCLUDE_PATH|PKG_CONFIG_PATH|CMAKE_PREFIX_PATH|MANPATH"
    r"|(CUDA|ROCM|HIP)_(HOME|PATH|ROOT)|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|_*LMOD_\w+|_*MODULE\w+|_ModuleTable\w+|LOADEDMODULES|_LMFILES_|XDG_RUNTIME_DIR"
    r"|BASH\w*|ENV|SHELL|SHELLOPTS|SHLVL|PWD|OLDPWD|_|(APPTAINER|SINGULARITY)(ENV)?_\w+|ENROOT_\w+"
)
# These describe this run and this task, so a value that was built into the image can only be wrong.
_OF_THE_RUN = re.compile(r"(CLUSTERRUN|SLURM)_\w+|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Variables:
    fixed: dict[str, str]  # they replace the image's
    defaults: dict[str, str]  # they count only where the image has none
    in_front: dict[str, str]  # search paths, which the image's follow


def for_the_program(container: Container, env: Mapping[str, str], given: Collection[str]) -> Variables:
    """`env` is what the program would have on the host. `given` are the names that were set for it, not inherited."""
    variables = Variables({}, {}, {})
    for name, value in env.items():
        if not _NAME.fullmatch(name):  # an exported bash function, such as `module`
            continue
        if name in container.env_names:
            (variables.in_front if name in _SEARCH_PATHS else variables.fixed)[name] = value
        elif _OF_THE_HOST.fullmatch(name):
            continue
        elif name in given or name in container.setup_names or _OF_THE_RUN.fullmatch(name):
            variables.fixed[name] = value
        else:
            variables.defaults[name] = value
    return variables


def for_the_runtime(inherited: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """The host's environment, with the runtime's own settings from `env`. The run's variables mark its processes."""
    wanted = (name for name in env if _FOR_THE_RUNTIME.fullmatch(name) or name.startswith("CLUSTERRUN_"))
    return {**inherited, **{name: env[name] for name in wanted}}
