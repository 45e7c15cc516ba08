"""The options that sbatch has in SLURM 22.05 to 26.05. A site's plugins may add others."""

from collections.abc import Mapping

SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip

FLAGS = frozenset({
    "consolidate-segments", "contiguous", "external", "help", "hold", "ignore-pbs", "no-requeue", "overcommit",
    "oversubscribe", "parsable", "quiet", "reboot", "requeue", "spread-job", "spread-segments", "stepmgr", "test-only",
    "usage", "use-min-nodes", "verbose", "version", "wait",
})  # fmt: skip

OPTIONAL_VALUE = frozenset({"exclusive", "get-user-env", "nice", "no-kill", "oom-kill-step", "propagate", "resv-ports"})

OPTIONS = FLAGS | OPTIONAL_VALUE | frozenset(SHORT.values()) | frozenset({
    "acctg-freq", "batch", "bb", "bbf", "cluster-constraint", "comment", "container", "container-id", "container-type",
    "cores-per-socket", "cpu-freq", "cpus-per-gpu", "deadline", "delay-boot", "export", "export-file", "extra", "gid",
    "gpu-bind", "gpu-freq", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "hint",
    "kill-on-invalid-dep", "mail-type", "mail-user", "mcs-label", "mem", "mem-bind", "mem-per-cpu", "mem-per-gpu",
    "mem-update", "mincpus", "network", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node", "ntasks-per-socket",
    "open-mode", "power", "prefer", "priority", "profile", "reservation", "resources", "segment", "signal",
    "sockets-per-node", "switches", "thread-spec", "threads-per-core", "time-min", "tmp", "tres-bind", "tres-per-task",
    "uid", "wait-all-nodes", "wckey", "wrap",
})  # fmt: skip

STANDS_ALONE = FLAGS | OPTIONAL_VALUE
NEEDS_VALUE = OPTIONS - STANDS_ALONE

# The variables that may stand in for a directive which a script lacks. They say who pays, where a job goes and which
# variables go with it, and never change its size. Where an option has two, sbatch prefers the first.
DEFAULTING_VARIABLES = {
    "account": ("SBATCH_ACCOUNT",),
    "clusters": ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"),
    "export": ("SBATCH_EXPORT",),
    "partition": ("SBATCH_PARTITION",),
    "qos": ("SBATCH_QOS",),
    "reservation": ("SBATCH_RESERVATION",),
    "wckey": ("SBATCH_WCKEY",),
}

_OLD_NAMES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters", "share": "oversubscribe"}


def value_in_environment(option: str, env: Mapping[str, str]) -> str | None:
    """What sbatch takes for an option that the script leaves out."""
    return next((env[name] for name in DEFAULTING_VARIABLES.get(option, ()) if env.get(name)), None)


def names_several_clusters(value: str) -> bool:
    return "," in value or value.lower() == "all"


def full_name(spelling: str) -> str:
    """The long name for `-A`, `--account`, `job_name`, or an abbreviation that sbatch would take, like `out`."""
    name = spelling.lstrip("-")
    if name in SHORT:
        return SHORT[name]
    dashed = name.lower().replace("_", "-")
    dashed = _OLD_NAMES.get(dashed, dashed)
    if dashed in OPTIONS:
        return dashed
    completions = [option for option in (*OPTIONS, *_OLD_NAMES) if option.startswith(dashed)]
    if len(completions) != 1:
        return name  # unknown or ambiguous, so it stays as it was written
    return _OLD_NAMES.get(completions[0], completions[0])
