import multiprocessing
import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

from clusterrun.training import CheckpointError
from clusterrun.training.checkpoint import folder as checkpoint_folder
from clusterrun.training.checkpoint.folder import CheckpointFolder
from tests.training.ranks import run


def contents(step):
    return {"state": {name: torch.full((20_000,), float(step)) for name in "abc"}}


def is_whole(found):
    expected = contents(found.contents["step"])["state"]
    return all(torch.equal(found.contents["state"][name], expected[name]) for name in expected)


def saved(folder, *steps, keep=3):
    store = CheckpointFolder(folder, keep, "launch")
    for step in steps:
        store.save(step, contents(step))
    return store


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_kill_at_any_instant_leaves_a_whole_checkpoint(tmp_path):
    def save_for_ever(store, step, pipe):
        while True:
            started = time.perf_counter()
            step += 1
            store.save(step, contents(step))
            pipe.send((step, time.perf_counter() - started))

    def kill_200_times():
        chance, step, mid_write = random.Random(0), 0, 0
        folder = tmp_path / "checkpoints"
        folder.mkdir()
        for attempt in range(200):
            store = CheckpointFolder(folder, 1, f"attempt{attempt}")
            reader, writer = multiprocessing.Pipe(duplex=False)
            if not (pid := os.fork()):
                try:
                    save_for_ever(store, step, writer)
                finally:
                    os._exit(1)
            writer.close()
            reported, seconds = reader.recv()
            time.sleep(chance.uniform(0, seconds))
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            mid_write += any(folder.glob(".*.partial"))
            found = store.open()
            step = found.contents["step"]
            assert is_whole(found) and not found.skipped and step >= reported
            assert not any(folder.glob(".*.partial"))
        return mid_write

    assert run(kill_200_times, 1, tmp_path)[0] > 0, "no kill fell within a write"


def test_the_newest_are_kept_and_plain_torch_loads_them(tmp_path):
    saved(tmp_path, 1, 2, 9, 10, keep=2)
    assert names(tmp_path) == ["step-000000009.pt", "step-000000010.pt"]
    loaded = torch.load(tmp_path / "step-000000010.pt", weights_only=True)
    assert (loaded["format"], loaded["step"]) == (1, 10)


def flip_a_bit_of_a_tensor(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


class Code:
    def __reduce__(self):
        return print, ("ran",)


DAMAGE = {
    "a flipped bit": flip_a_bit_of_a_tensor,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "empty": lambda path: path.write_bytes(b""),
    "someone else's file": lambda path: torch.save([1], path),
    "a pickle that runs code": lambda path: torch.save({"format": 1, "state": Code()}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_no_longer_counts(tmp_path, damage):
    store = saved(tmp_path, 1, 5, keep=2)
    DAMAGE[damage](tmp_path / "step-000000005.pt")
    found = store.open()
    assert found.contents["step"] == 1 and is_whole(found)
    assert [text.split()[0] for text in found.skipped] == ["step-000000005.pt"]
    store.save(2, contents(2))
    assert names(tmp_path) == ["step-000000001.pt", "step-000000002.pt", "step-000000005.damaged"]


def test_when_none_loads_every_attempt_fails(tmp_path):
    store = saved(tmp_path, 1)
    flip_a_bit_of_a_tensor(tmp_path / "step-000000001.pt")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"no checkpoint can be loaded: step-000000001\.pt .*wrong checksum"):
            store.open()


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    store = saved(tmp_path, 1)
    torch.save({"format": 2}, tmp_path / "step-000000002.pt")
    with pytest.raises(CheckpointError, match="Upgrade clusterrun"):
        store.open()


def test_an_unreadable_file_is_not_taken_for_damage(tmp_path):
    store = saved(tmp_path, 1)
    (tmp_path / "step-000000002.pt").mkdir()
    with pytest.raises(IsADirectoryError):
        store.open()


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes checksums")
def test_checksums_are_written_though_the_program_turned_them_off(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert is_whole(saved(tmp_path, 1).open())
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_in_the_systems_words(tmp_path, monkeypatch):
    store, write = saved(tmp_path, 1, keep=1), checkpoint_folder._write

    def write_to_a_full_device(file, what):
        with Path("/dev/full").open("wb") as full:
            os.dup2(full.fileno(), file.fileno())
        write(file, what)

    monkeypatch.setattr(checkpoint_folder, "_write", write_to_a_full_device)
    with pytest.raises(CheckpointError, match=r"step-000000002\.pt.*No space left on device"):
        store.save(2, contents(2))
    assert names(tmp_path) == ["step-000000001.pt"] and is_whole(store.open())


def test_a_write_that_fails_part_way_is_named_too(tmp_path):
    def main():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(CheckpointError) as failure:
            saved(tmp_path, 1)
        return str(failure.value)

    assert "File too large" in run(main, 1, tmp_path)[0]


def test_a_writer_that_falls_silent_is_replaced_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_folder, "_WRITER_SILENCE_SECONDS", 0)
    (tmp_path / ".step-000000001.launch.0.partial").touch()
    store = saved(tmp_path, 1)
    assert is_whole(store.open())
    for writer in range(3):
        (tmp_path / f".step-000000002.launch.{writer}.partial").touch()
    with pytest.raises(CheckpointError, match="3 ranks began to, and none finished"):
        store.save(2, contents(2))
