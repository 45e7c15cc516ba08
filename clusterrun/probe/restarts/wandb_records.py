"""The run directory's record of the W&B runs that the program has begun: a file for each, in each attempt."""

from __future__ import annotations

import json
import os
from dataclasses import asdict

from .wandb_calls import WandbRun, digest

_FOLDER = "wandb-ids"


class WandbRecords:
    def __init__(self, run_dir: str, caller: str) -> None:
        """Callers, such as two ranks or two scripts, never see one another's runs."""
        self._folder = os.path.join(run_dir, _FOLDER, digest(caller))

    def before(self, attempt: int) -> list[WandbRun]:
        """Each run of the attempts before this one, as it was last seen."""
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        seen = [self._read(name) for name in names if name.endswith(".json")]
        latest = {run.id: run for run in sorted(seen, key=lambda run: run.attempt) if run.attempt < attempt}
        return list(latest.values())

    def claim(self, run_id: str, attempt: int) -> bool:
        """Whether this is the first call of the attempt, in any process, to go on with that run."""
        try:
            os.close(os.open(self._path(run_id, attempt, ".claim"), os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return False
        return True

    def is_claimed(self, run_id: str, attempt: int) -> bool:
        return os.path.exists(self._path(run_id, attempt, ".claim"))

    def release(self, run_id: str, attempt: int) -> None:
        os.remove(self._path(run_id, attempt, ".claim"))

    def write(self, run: WandbRun) -> None:
        os.makedirs(self._folder, exist_ok=True)
        unfinished = self._path(run.id, run.attempt, ".new")
        with open(unfinished, "w") as file:
            json.dump({**asdict(run), "facts": sorted(run.facts)}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, self._path(run.id, run.attempt, ".json"))

    def _read(self, name: str) -> WandbRun:
        with open(os.path.join(self._folder, name)) as file:
            fields = json.load(file)
        return WandbRun(
            id=fields["id"],
            attempt=fields["attempt"],
            facts=frozenset(fields["facts"]),
            config_keys=tuple(fields["config_keys"]),
            offline=fields["offline"],
            complete=fields["complete"],
        )

    def _path(self, run_id: str, attempt: int, suffix: str) -> str:
        return os.path.join(self._folder, f"{attempt}-{run_id}{suffix}")
