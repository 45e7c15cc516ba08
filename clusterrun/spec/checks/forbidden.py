"""Holds a job to a partition's `forbid`."""

from collections.abc import Iterator, Mapping, Sequence

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.cluster import Partition
from clusterrun.spec.job import Job, Resources
from clusterrun.spec.sbatch.options import DEFAULTING_VARIABLES, OPTIONS


def is_forbidden(name: str, forbid: Sequence[str]) -> bool:
    """Whether sbatch might take this directive for a forbidden one. It completes any name that it doesn't know."""
    if name in OPTIONS:
        return name in forbid
    start = name.lower().replace("_", "-")
    return any(each.lower().replace("_", "-").startswith(start) for each in forbid)


def forbidden_keys(written: Job, partition: Partition, where: str, *, is_listed: bool) -> Iterator[Mistake]:
    """Each forbidden directive or resource that the job's file gives. To repeat the site's own value is no offence.

    A partition that `is_listed` in the cluster file is on offer, so naming it is not giving `--partition`.
    """
    for name, value in written.sbatch.items():
        if is_forbidden(name, partition.forbid) and value != partition.sbatch.get(name):
            yield Mistake(("sbatch", name), f"but {where} forbids a job to set --{name}.\nRemove the key.")
    given = written.resources.model_fields_set - ({"partition"} if is_listed else set())
    for name in partition.forbid:
        if name in Resources.model_fields and name in given:
            remedy = f"Remove the key, or pass resources.{name}=null."
            yield Mistake(("resources", name), f"but {where} forbids a job to set it.\n{remedy}")


def check_variables(partition: Partition, env: Mapping[str, str]) -> None:
    """Raises BadInput for a variable from which sbatch would take a forbidden directive."""
    in_the_script = {"partition": partition.slurm_partition} | partition.sbatch
    for option, variables in DEFAULTING_VARIABLES.items():
        # SBATCH_EXPORT is how a site itself sets that option.
        if option == "export" or option not in partition.forbid or in_the_script.get(option):
            continue
        for name in filter(env.get, variables):
            raise BadInput(f"${name} is {env[name]!r}, but the cluster file forbids --{option}.\nUnset the variable.")
