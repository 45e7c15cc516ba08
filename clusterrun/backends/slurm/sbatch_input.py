"""What sbatch is given beside a script: variables, which overrule its directives, and options, which overrule both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from clusterrun.backends.errors import Refused
from clusterrun.backends.slurm.clusters import configured_cluster
from clusterrun.spec.sbatch.header import Notes, read_header
from clusterrun.spec.sbatch.options import DEFAULTING_VARIABLES, names_several_clusters, value_in_environment

_OF_SLURM = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_")
TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")


def sbatch_environment(env: Mapping[str, str], script: str) -> dict[str, str]:
    """Without what an enclosing job left, and without variables that would overrule the script."""
    written = _directives(script)
    defaults = [name for option, names in DEFAULTING_VARIABLES.items() if option not in written for name in names]
    kept = {*TO_REACH_SLURM, *defaults}
    return {name: value for name, value in env.items() if name in kept or not name.startswith(_OF_SLURM)}


def exclusion(script: str, nodes: Sequence[str]) -> list[str]:
    """The option that keeps a job off these nodes, and still off those that its script names."""
    return [f"--exclude={','.join(filter(None, [_directives(script).get('exclude'), *nodes]))}"] if nodes else []


def target_cluster(env: Mapping[str, str], script: str) -> str | None:
    """Where sbatch will send the script, if that is known. Raises Refused where sbatch would pick one of several."""
    chosen = _directives(script).get("clusters") or value_in_environment("clusters", env)
    if chosen and names_several_clusters(chosen):
        raise Refused(f"--clusters is {chosen!r}, but a run stays on one cluster. Pass sbatch.clusters=NAME.")
    return chosen.lower() if chosen else configured_cluster()


def _directives(script: str) -> dict[str, str | None]:
    return {name: option.value for name, option in read_header(script, Notes()).items()}
