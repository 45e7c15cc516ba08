"""Reads what W&B and TensorBoard have left on the disk. W&B is only ever run offline."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_KINDS_THAT_END_A_RECORD = (1, 4)  # a whole record, and the last chunk of one


def offline_wandb(folder):
    """Variables that keep W&B off the network, and out of the home folder."""
    own = str(folder / "wandb-home")
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), own),
    }


@dataclass
class OfflineRun:
    """What one call of `wandb.init` left for `wandb sync`."""

    id: str
    resumes: bool
    history: list[dict]

    def values(self, key):
        return [row[key] for row in self.history if key in row]


def offline_runs(folder):
    """In the order in which they began."""
    paths = sorted(Path(folder).glob("**/offline-run-*/run-*.wandb"), key=lambda path: path.parent.name)
    return [_offline_run(path) for path in paths]


def _offline_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    records = [Record.FromString(data) for data in _records(path.read_bytes())]
    rows = [record.history.item for record in records if record.HasField("history")]
    return OfflineRun(
        id=path.stem.removeprefix("run-"),
        resumes=any(record.run.resume for record in records),
        history=[{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows],
    )


def _records(data):
    """The file has LevelDB's log format: records are cut into chunks, none of which crosses a block's end."""
    place = _FILE_HEADER_BYTES
    record = b""
    while place + _CHUNK_HEADER.size <= len(data):
        left_in_the_block = -place % _BLOCK_BYTES
        if 0 < left_in_the_block < _CHUNK_HEADER.size:
            place += left_in_the_block
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(data, place)
        place += _CHUNK_HEADER.size
        record += data[place : place + length]
        place += length
        if kind in _KINDS_THAT_END_A_RECORD:
            yield record
            record = b""


def tensorboard_curves(folder, tag):
    """The steps of each run that TensorBoard would show under `folder`, read as its Python loader reads them."""
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    events = EventMultiplexer(tensor_size_guidance={"scalars": 0}).AddRunsFromDirectory(str(folder))
    events.Reload()
    runs = [run for run, tags in events.Runs().items() if tag in tags["tensors"]]
    return {run: [event.step for event in events.Tensors(run, tag)] for run in runs}
