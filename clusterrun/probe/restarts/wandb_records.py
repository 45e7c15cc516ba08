"""The run directory's record of the W&B runs that the program has begun: a file for each, in each attempt."""

from __future__ import annotations

import json
import os
from typing import Sequence

from .wandb_calls import Call, WandbRun, digest

_FOLDER = "wandb-ids"


class WandbRecords:
    def __init__(self, run_dir: str, caller: str, attempt: int) -> None:
        """Callers, such as two ranks or two scripts, never see one another's runs. `attempt` is the present one."""
        self._folder = os.path.join(run_dir, _FOLDER, digest(caller))
        self._attempt = attempt

    def earlier(self) -> list[WandbRun]:
        """Each run of the attempts before this one, as it was last seen."""
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        seen = [self._read(name) for name in names if name.endswith(".json")]
        seen.sort(key=lambda run: run.attempt)
        latest = {run.id: run for run in seen if run.attempt < self._attempt}
        return list(latest.values())

    def claim(self, run_id: str) -> bool:
        """Whether this is the first call of the attempt, in any process, to go on with that run."""
        try:
            os.close(os.open(self._path(run_id, ".claim"), os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return False
        return True

    def release(self, run_id: str) -> None:
        os.remove(self._path(run_id, ".claim"))

    def has_left_one_behind(self, earlier: Sequence[WandbRun]) -> bool:
        """Whether the last attempt that had runs had one that no call has gone on with."""
        last = max((run.attempt for run in earlier), default=0)
        return any(not os.path.exists(self._path(run.id, ".claim")) for run in earlier if run.attempt == last)

    def write(self, run: WandbRun) -> None:
        fields = {
            "version": 1,
            "id": run.id,
            "attempt": run.attempt,
            "facts": sorted(run.call.facts),
            "tuning": run.call.tuning,
            "config_keys": run.config_keys,
            "offline": run.offline,
            "complete": run.complete,
        }
        os.makedirs(self._folder, exist_ok=True)
        unfinished = self._path(run.id, ".new")
        with open(unfinished, "w") as file:
            json.dump(fields, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, self._path(run.id, ".json"))

    def _read(self, name: str) -> WandbRun:
        with open(os.path.join(self._folder, name)) as file:
            fields = json.load(file)
        return WandbRun(
            id=fields["id"],
            attempt=fields["attempt"],
            call=Call(frozenset(fields["facts"]), fields["tuning"]),
            config_keys=tuple(fields["config_keys"]),
            offline=fields["offline"],
            complete=fields["complete"],
        )

    def _path(self, run_id: str, suffix: str) -> str:
        return os.path.join(self._folder, f"{self._attempt}-{run_id}{suffix}")
