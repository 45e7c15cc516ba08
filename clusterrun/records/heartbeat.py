"""What a worker reports about a rank. Every rule about a live attempt is a function of these."""

from __future__ import annotations

from dataclasses import dataclass, field

from clusterrun.probe.measurements import NONE, Unfinished
from clusterrun.probe.stacks.activity import Activity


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
    gpu_spins: bool = False  # meanwhile, or may, where its utilisation is not known
    left_loop: bool = False  # it is outside every loop that was around its last backward pass

    # Progress
    pid: int = 0
    sees_torch: bool = False  # the probe's hooks are in it
    world_size: int = 0  # of its process group; 0 without one
    started: bool = False  # the present process has finished a step
    beats_only: bool = False
    progress: int = 0
    steps: int = 0
    phase_changes: int = 0
    backwards_begun: int = 0
    first_pass_ms: int = 0  # how long a pass took before the probe knew its forward pass as a step's beginning
    batches: int = 0

    # Loaders. `probe/measurements.py` says more.
    batches_asked: int = 0
    training_batches: int = 0
    epoch_batches: int = 0
    epoch_length: int = 0  # 0 where it is not known
    epoch_end: str = ""
    last_batch_aside: bool = False

    # Process groups. The counts are kept up only while the rank makes no progress.
    collectives: int = 0
    groups: str = ""
    collectives_after_step: bool = False  # it has begun one since its last step ended
    unfinished: int = Unfinished.UNKNOWN

    # Visible work
    passes: int = 0
    new_stacks: int = 0
    busy_ticks: int = 0
    compiler_ticks: int = 0
    computing_ticks: int = 0  # busy several times in a row, be it only by spinning
    transfer_ticks: int = 0
    suspensions: int = 0

    # Evidence
    ooms: int = 0
    oom_errors: int = 0  # each one, where `ooms` has one for all between two steps
    lost_batches: int = 0  # training batches that were skipped after one
    oom: str = ""
    oom_fresh: bool = False  # no progress since
    oom_unanswered: bool = False  # not even another batch or forward pass since
    oom_outside_training: bool = False  # as in validation
    oom_batch: str = ""  # the size of validation's batch, in words
    oom_samples: str = ""
    host_bytes: int = 0  # all the node's memory, once there has been an OOM
    divergence: str = ""  # JSON with the fields of a `Finding`
    host_oom_kills: int = 0
    gpu_fault: str = ""
    gpu_squatters: str = ""
    log_mark: int = 0  # the log's size shortly before the last progress

    # What is gathered only after a hang
    inspection: int = 0  # the last one that this rank has answered
    latest_collectives: str = ""  # JSON
    loader_stack: str = ""  # of a loader worker that is in the middle of a batch

    # The end
    ran_to_its_end: bool = False  # with no exception and no bad status; only the teardown was left
    exit_stack: str = ""  # where it exited with a bad status, or crashed
    exit_message: str = ""
    exited_in_a_handler: bool = False  # of an exception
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
    own_bytes: int = 0  # with its share of the pages that it has in common with others
    children_bytes: int = 0  # likewise
    measured_at_step: int = 0  # `steps` when these two were read
    gpu_memory_bytes: int = 0
    gpu_percents: tuple[tuple[int, int], ...] = ()  # the index and the utilisation of each of the task's GPUs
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
