"""Which GPUs a step asks for. A step inherits its job's request, and in two cases that is the wrong one.

A job that has whole nodes and asked for no GPUs passes none on. One that asked for them by task gives each task only
its own, so `torch.cuda.set_device(LOCAL_RANK)` fails, NCCL can't reach a peer's memory, and a step of one task on each
node gets one GPU. `--gpu-bind=none` is no cure: under it, SLURM 22.05 leaves CUDA_VISIBLE_DEVICES unset. So in both
cases the step asks for the GPUs by node.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from clusterrun.spec.plan import Plan
from clusterrun.spec.sbatch.options import full_name

# srun takes each of these as an option. From 23.11, --gpus-per-task implies the two that begin with SLURM_TRES.
_BY_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_BY_JOB = ("SLURM_GPUS", "SLURM_GPUS_PER_SOCKET")
_BINDINGS = ("gpu-bind", "tres-bind")
_REQUESTS = ("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task")


@dataclass(frozen=True)
class StepGpus:
    """What a step asks for on each node. With 0, it inherits the job's request and binding."""

    per_node: int = 0
    keeps_binding: bool = False

    def options(self, env: Mapping[str, str]) -> list[str]:
        """For srun. There are none where SLURM does not manage the GPUs: it would refuse the step."""
        held = int(env.get("SLURM_GPUS_ON_NODE") or 0)
        count = min(self.per_node, held)
        return [f"--gpus-per-node={count}"] if count else []

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, without the variables that would contradict the options."""
        if not self.per_node:
            return dict(env)
        dropped = _BY_JOB if self.keeps_binding else (*_BY_JOB, *_BY_TASK)
        return {name: value for name, value in env.items() if name not in dropped}


INHERITED = StepGpus()


def gpus_of_ranks(plan: Plan) -> StepGpus:
    """Each rank sees all the job's GPUs on its node, unless the job or the site has chosen otherwise."""
    site = plan.site
    srun_options = {full_name(word.partition("=")[0]) for word in site.srun_args if word.startswith("--")}
    if srun_options & set(_REQUESTS) or any(word.startswith("-G") for word in site.srun_args):
        return INHERITED
    if any(_binds(plan, name) for name in _BINDINGS):
        # The binding holds. But a job that asked for no GPUs has none to bind, until the step asks for them.
        per_node = plan.job.resources.gpus_per_node if site.gpu_request == "none" else 0
        return StepGpus(per_node, keeps_binding=True)
    return gpus_of_a_node(plan)


def gpus_of_a_node(plan: Plan) -> StepGpus:
    """For a step of one task on a node, such as `stage`, which sees all the job's GPUs there whatever the ranks do."""
    directives = plan.site.sbatch | plan.job.sbatch
    is_inherited = plan.site.gpu_request in ("gres", "gpus-per-node") and not any(map(directives.get, _BINDINGS))
    return StepGpus(0 if is_inherited else plan.job.resources.gpus_per_node)


def _binds(plan: Plan, directive: str) -> bool:
    """Whether this directive ties tasks to GPUs. Its value may be `none`, or `gres/gpu:none`."""
    value = (plan.site.sbatch | plan.job.sbatch).get(directive)
    return bool(value) and not str(value).endswith("none")
