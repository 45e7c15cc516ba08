"""Finds the cluster files, lays the user's over the site's, and hands each partition what it inherits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clusterrun.errors import BadInput, Mistake
from clusterrun.spec.cluster import Cluster, PartitionSettings
from clusterrun.spec.reading.documents import Document, read_document
from clusterrun.spec.reading.validation import validate
from clusterrun.spec.reading.values import choices
from clusterrun.spec.sbatch.directives import MEMORY_DIRECTIVES
from clusterrun.spec.users_file import refuse_forbidden_settings, with_rules_of_each

VARIABLE = "CLUSTERRUN_CLUSTER"
SITE_FILE = Path("/etc/clusterrun/cluster.yaml")
# A partition's items follow those at the top of the file.
_APPENDED_KEYS = ("setup", "health_check", "srun_args", "require", "forbid")


def cluster_files() -> list[Path]:
    """The files in force, the site's first."""
    if chosen := os.environ.get(VARIABLE):
        path = Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a closed folder)
            raise BadInput(f"${VARIABLE} is {chosen!r}, but there is no such file.\nCorrect the variable, or unset it.")
        return [path]
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return list(filter(os.path.exists, (SITE_FILE, config / "clusterrun/cluster.yaml")))


def load_cluster(paths: Sequence[Path] | None = None) -> Cluster:
    """The cluster that `paths`, or else the files in force, describe together. A later file overrides an earlier."""
    documents = [
        read_document(path, example="default_partition: gpu") for path in (cluster_files() if paths is None else paths)
    ]
    merged: dict[str, Any] = {}
    origins: dict[str, Document] = {}  # the file that last set each key
    earlier: list[Cluster] = []  # what each file says alone, for the rules that a later one can't loosen
    for document in documents:
        own = _keys_set_by(validate(Cluster, document), document)
        alone = _with_inheritance(own)
        # Signatures add up, and the site's usage_dir stays whatever a user's file says.
        own["signatures"] = (*merged.get("signatures", ()), *own.get("signatures", ()))
        if "usage_dir" in merged:
            own.pop("usage_dir", None)
        origins |= dict.fromkeys(own, document)
        merged = _overlay(merged, own)
        for site in earlier:
            refuse_forbidden_settings(document, alone, site, _with_inheritance(merged))
        earlier.append(alone)

    # Folders are expanded after the merge: the site's may hold a variable that this user lacks, and has replaced.
    for key in merged.keys() & {"runs_dir", "usage_dir"}:
        try:
            merged[key] = str(origins[key].path.absolute().parent / expand_path(merged[key]))
        except ValueError as error:
            raise origins[key].explain(Mistake(key, str(error))) from None

    cluster = _with_inheritance(merged)
    if len(earlier) > 1:
        cluster = with_rules_of_each(earlier, cluster)
    default = cluster.default_partition
    if default and cluster.partitions and default not in cluster.partitions:
        for name in default.split(","):
            if name not in cluster.partitions:
                problem = f"which is not under `partitions`.\n{choices(name, cluster.partitions)}"
                raise origins["default_partition"].explain(Mistake("default_partition", problem))
    return cluster


def _with_inheritance(data: dict[str, Any]) -> Cluster:
    shared = {key: value for key, value in data.items() if key in PartitionSettings.model_fields}
    partitions = {name: _inherit(shared, entry) for name, entry in data.get("partitions", {}).items()}
    return Cluster.model_validate(data | {"partitions": partitions})


def expand_path(text: str) -> Path:
    """Expands `~` and variables. Unlike a shell, it refuses a variable that isn't set."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise ValueError(f"but ${name} is not set.\nSet it, or write the path out.")
        return os.environ[name]

    try:
        return Path(re.sub(r"\$(?:\{(\w+)\}|([A-Za-z_]\w*))", value, text)).expanduser()
    except RuntimeError:
        raise ValueError("but that user has no home folder.\nWrite the path out.") from None


def _keys_set_by(layer: Cluster, document: Document) -> dict[str, Any]:
    """The keys that one file sets, without any default. Its templates get absolute paths."""
    data = layer.model_dump(exclude_unset=True)
    folder = document.path.absolute().parent
    sections: list[tuple[tuple[str, ...], dict[str, Any]]] = [((), data)]
    for name, entry in data.get("partitions", {}).items():
        sections.append((("partitions", name), entry))
        # Validation fills this key in, so only the document can tell whether the file set it.
        if "slurm_partition" in (document.get(("partitions", name)) or {}):
            entry["slurm_partition"] = layer.partitions[name].slurm_partition
        else:
            del entry["slurm_partition"]
    for prefix, section in sections:
        if "template" in section:
            section["template"] = folder / os.path.expanduser(section["template"])  # noqa: PTH111
            if not os.path.isfile(section["template"]):  # noqa: PTH113
                problem = f"but {section['template']} is not a file.\nGive its path from the cluster file's folder."
                raise document.explain(Mistake((*prefix, "template"), problem))
    return data


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """`above` laid over `below`. Mappings merge key by key, except `gpu_types`; other values replace."""
    merged = dict(below)
    for key, value in above.items():
        earlier = below.get(key)
        if not isinstance(value, dict) or not isinstance(earlier, dict) or key == "gpu_types":
            merged[key] = value
            continue
        if key == "sbatch" and any(value.get(name) for name in MEMORY_DIRECTIVES):
            # SLURM takes one request for memory, so the later replaces the earlier, whichever directive it used.
            earlier = {name: each for name, each in earlier.items() if name not in MEMORY_DIRECTIVES}
        merged[key] = _overlay(earlier, value)
    return merged


def _inherit(shared: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """A partition's entry, completed with the settings at the top of the file."""
    added_up = {key: (*shared.get(key, ()), *entry.get(key, ())) for key in _APPENDED_KEYS}
    mounts = [mount for layer in (shared, entry) for mount in layer.get("container", {}).get("mounts", ())]
    return _overlay(_overlay(shared, entry), {"container": {"mounts": mounts}}) | added_up
