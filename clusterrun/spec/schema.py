"""JSON Schemas of the job file and the cluster file, for editors."""

from typing import Any

from pydantic import BaseModel

from clusterrun.spec.cluster import Cluster
from clusterrun.spec.job import Job

Schema = dict[str, Any]
_STRING = {"type": "string"}


def job_schema() -> Schema:
    schema = _schema(Job, "clusterrun job file")
    schema["properties"]["container"]["anyOf"].append({"enum": ["none", False]})
    return schema


def cluster_schema() -> Schema:
    schema = _schema(Cluster, "clusterrun cluster file")
    # A partition's entry may be empty, which YAML reads as null.
    entries = schema["properties"]["partitions"]["anyOf"][0]
    entries["additionalProperties"] = {"anyOf": [entries["additionalProperties"], {"type": "null"}]}
    return schema


def _schema(model: type[BaseModel], title: str) -> Schema:
    schema = model.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for name, field in section["properties"].items():
            section["properties"][name] = _as_written(name, field, name in section.get("required", ()))
    # An editor that reads YAML 1.1 takes the key `on` for true.
    if notifier := schema["$defs"].get("Notifier"):
        notifier["properties"]["true"] = notifier["properties"]["on"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": title}


def _as_written(name: str, field: Schema, is_required: bool) -> Schema:
    """Widens a field to what the reader takes: null for the default, and one item in place of a list."""
    about = {key: field.pop(key) for key in ("description", "default") if key in field}
    field.pop("title", None)
    forms: list[Schema] = field.get("anyOf", [field])
    if field.get("type") == "array":
        item = {"anyOf": [field["items"], _STRING]} if name == "notify" else field["items"]
        forms = [field | {"items": item}, item]
        if "enum" in item:  # a list of choices may also be written `a, b`
            forms.append(_STRING | {"pattern": ","})
    if not is_required and {"type": "null"} not in forms:
        forms = [*forms, {"type": "null"}]
    return about | {"anyOf": forms}
