"""What a worker reports about a rank. Every rule about a live attempt is a function of these."""

from __future__ import annotations

from dataclasses import dataclass, field

from clusterrun.probe.activity import Activity
from clusterrun.probe.measurements import NONE


@dataclass(slots=True)
class Heartbeat:
    """One rank at one moment. Counters only rise, so a reader that misses heartbeats misses nothing."""

    rank: int
    task: int  # under `launch: self` one task has several ranks
    node: str = ""
    tick: int = 0
    roll_call: int = 0  # the last one that this worker answered

    activity: Activity = Activity.UNSEEN
    call: str = ""  # where the rank waits for its peers
    phase: str = ""
    phase_timeout: float = 0.0
    stack: str = ""  # innermost frame first; kept only while the rank makes no progress
    handling: str = ""  # the exception that it is in the middle of handling
    holds_gil: bool = False
    frozen_on_cuda: bool = False  # at one instruction for seconds: a CUDA synchronisation, or any long call
    gpu_spins: bool = False  # meanwhile

    # Progress
    pid: int = 0
    world_size: int = 0  # of its process group; 0 without one
    started: bool = False  # the present process has finished a step
    beats_only: bool = False
    progress: int = 0
    steps: int = 0
    phase_changes: int = 0
    backwards_begun: int = 0
    batches: int = 0
    collectives: int = 0

    # Visible work
    passes: int = 0
    new_stacks: int = 0
    busy_ticks: int = 0
    compiler_ticks: int = 0
    suspensions: int = 0

    # Evidence
    ooms: int = 0
    oom_errors: int = 0  # each one, where `ooms` has one for all between two steps
    lost_batches: int = 0  # training batches that were skipped after one
    oom: str = ""
    oom_fresh: bool = False  # no progress since
    oom_unanswered: bool = False  # not even another batch or forward pass since
    divergence: str = ""  # JSON with the fields of a `Finding`
    host_oom_kills: int = 0
    gpu_fault: str = ""
    gpu_squatters: str = ""
    log_mark: int = 0  # the log's size shortly before the last progress

    # The end
    exit_code: int | None = None  # of the task's command
    terminated: bool = False  # the worker got SIGTERM
    steps_since_sigterm: int = NONE  # NONE unless the program itself handled a SIGTERM from another process
    ended: bool = False  # the worker's last word
    survivors: int = 0
    worker_lost: bool = False

    # Checkpoints
    position: int = NONE
    total_position: int = NONE
    resumed_position: int = NONE
    saved_position: int = NONE
    rescuable_position: int = NONE
    saves: int = 0
    loads: int = 0
    saving: bool = False
    cooperates: bool = False
    stop_seen: bool = False
    accumulates: bool = False
    rescues_answered: int = 0
    rescue_failure: str = ""

    # What a restart did. `probe/measurements.py` gives the form of each text.
    first_position: int = NONE
    checkpoints_saved: int = 0
    last_checkpoint: str = ""
    save_held: bool = False
    later_optimizers: int = 0
    files_read: tuple[str, ...] = ()
    files_made: tuple[str, ...] = ()
    first_steps: tuple[str, ...] = ()
    seen_batches: str = ""
    attachment: str = ""

    # For people
    memory_bytes: int = 0
    gpu_memory_bytes: int = 0
    cpus: int = 0
    loader_workers: int = 0
    data_ms: int = 0
    compute_ms: int = 0
    sync_ms: int = 0
    other_ms: int = 0
    notes: tuple[str, ...] = ()
    metrics: dict[str, float | str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[int, int]:
        return self.task, self.rank

    @property
    def live(self) -> bool:
        return self.activity is not Activity.EXITED
