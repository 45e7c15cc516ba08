"""Prometheus's text format, as node_exporter's textfile collector takes it: no timestamps, and no series twice."""

from collections.abc import Iterable, Mapping

Labels = Mapping[str, str]


def gauge(name: str, meaning: str, samples: Iterable[tuple[Labels, float | None]]) -> str:
    """The lines of one metric. An unknown value has no line. Of samples with equal labels, the first counts."""
    values: dict[str, float] = {}
    for labels, value in samples:
        if value is not None:
            values.setdefault(_braces(labels), value)
    name = f"clusterrun_{name}"
    lines = [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
    lines += [f"{name}{labels} {value:.12g}" for labels, value in values.items()]
    return "\n".join(lines) + "\n"


def ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100


def _braces(labels: Labels) -> str:
    pairs = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
    return f"{{{pairs}}}" if pairs else ""


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
