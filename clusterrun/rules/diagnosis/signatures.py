"""What a line in a log means. One table, which a site's cluster file extends at the top."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable

from clusterrun.probe.failures.oom import ABSURD_SIZE
from clusterrun.records.causes import Cause


class Sign(enum.Enum):
    """Lines that mean something, but name no cause."""

    BENIGN = "benign"
    CAUGHT_OOM = "caught_oom"  # the program dealt with it; evidence only if a hang follows
    VICTIM = "victim"  # what an innocent rank prints when a peer fails
    RELAYED = "relayed"  # a launcher says that one of its ranks failed
    TIMEOUT = "timeout"  # a victim that gave up waiting
    UNREDUCED = "unreduced"  # DDP's complaint after an abandoned step, or about unused parameters
    NO_GPU = "no_gpu"  # the node's fault, if the job asked for one
    PASSING_STORAGE = "passing_storage"  # a fault of a network file system that a new start gets over


Meaning = Cause | Sign

SLURMS_OOM = r"oom[-_]kill event|task \d+: Out Of Memory|[Ee]xceeded (job |step |virtual )?memory limit"

# The first match wins.
_TABLE: tuple[tuple[Meaning, str], ...] = (
    (Cause.TIME_LIMIT, r"DUE TO TIME LIMIT|this job is timed-out"),
    (Cause.PREEMPTED, r"DUE TO PREEMPTION|this job is preempted"),
    (Cause.NODE_FAILURE, r"DUE TO NODE FAILURE|srun: error: Node failure on|Task launch for \S+ failed on node"),
    (Cause.REQUEUED, r"DUE TO JOB REQUEUE"),
    (Sign.VICTIM, r"DUE TO TASK FAILURE"),
    (Cause.CANCELLED, r"\*\*\* (JOB|STEP) \S+ (ON \S+ )?CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL)"),
    (Cause.ERROR, r"clusterrun: the container did not start: "),
    (Sign.TIMEOUT, ABSURD_SIZE),
    (Sign.BENIGN, r"would cause OOM|OOM is not an error|NCCL INFO|(allocation|mapping) failed with OOM on device"),
    (
        Sign.CAUGHT_OOM,
        r"(?i)(warning|caught|skip).{0,120}(out of memory|\bOOM\b)|(out of memory|\bOOM\b).{0,400}(skip|will continue)"
        r"|recover from OOM",
    ),
    (
        Cause.NETWORK,
        # The fabric's errors end in the system's words for an errno, which sound like a full disk or a lack of memory.
        r"NET/OFI .{0,200}(?i:error|fail|unable to|couldn't)|Call to (ibv|mlx5dv)_\w+ failed",
    ),
    (
        Cause.SHARED_MEMORY,
        r"killed by signal: Bus error|bus error encountered in worker|(insufficient|out of) shared memory"
        r"|unable to (write to|resize|mmap|open shared memory object|allocate shared memory).{0,60}</?torch_"
        r"|failed to extend /dev/shm|while creating shared memory segment",
    ),
    (
        Cause.HOST_MEMORY,
        rf"{SLURMS_OOM}|Out of memory: Kill"
        r"|\[Errno 12\] Cannot allocate memory|(?<![A-Za-z])(_Array)?MemoryError\b|std::bad_alloc",
    ),
    (
        Cause.OUT_OF_MEMORY,
        r"(?i)out of memory|OutOfMemoryError|DefaultCPUAllocator|posix_memalign|_ALLOC_FAILED|RESOURCE.EXHAUSTED"
        r"|(?<!LAUNCH_)OUT_OF_RESOURCES|(ERROR_OUT_OF|OUT_OF_DEVICE)_MEMORY|DEVICE_ALLOCATION_FAILED"
        r"|No executable batch size|cudaErrorMemoryAllocation|OOM trying to allocate"
        # NCCL says this of any failed allocation; a small one fails for other reasons.
        r"|Failed to CUDA [cm]alloc (async )?\d{7,} bytes",
    ),
    (
        Cause.HARDWARE,
        r"(?i)uncorrectable (ECC|NVLink)|ECCUncorrectable|fallen off the bus|GPU is lost|CUDA error: unknown error"
        r"|NVRM: Xid \S+ (48|6[2-4]|74|79|9[245]|119|120|140)\b|Unable to determine the device handle"
        r"|CUDA-capable device\(s\) is/are busy or unavailable|CUDA unknown error"
        r"|peer GPU memory over nvlink or a hardware error|(CUDA error|Error 802): system not yet initialized"
        r"|HW Exception by GPU node-\d+|reason ?: ?GPU Hang",
    ),
    (
        Sign.NO_GPU,
        r"No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|no (CUDA|ROCm)-capable device is detected"
        r"|only supported with GPUs, no GPUs found",
    ),
    (Sign.PASSING_STORAGE, r"Stale (NFS )?file handle|Cannot send after transport endpoint shutdown"),
    (
        Cause.STORAGE,
        r"No space left on device|Disk quota exceeded|Input/output error|Read-only file system"
        r"|File too large|PytorchStreamWriter failed|inline_container.cc:\d+\] \. unexpected pos"
        r"|File \S.* cannot be opened",
    ),
    # A child of multiprocessing reads such a pickle when its parent has died.
    (Sign.VICTIM, r"spawn\.py (_pickle\.UnpicklingError: pickle data was truncated|EOFError: Ran out of input)"),
    (
        Cause.BAD_CHECKPOINT,
        r"PytorchStreamReader failed|storage has wrong (byte )?size|unexpected EOF, expected \d+ more bytes"
        r"|serialization\.py.*(EOFError|pickle data was truncated|invalid load key|Unsupported operand|\[Errno 22\])"
        r"|UnpicklingError: pickle data was truncated|EOFError: Ran out of input"
        r"|Error while deserializing header|no checkpoint can be loaded",
    ),
    (
        Cause.NETWORK,
        # Other asynchronous events, such as a port that comes up, do no harm.
        r"NET/IB\S* ?: (\S+ )?(Got completion|Got CQE with error|async fatal event)"
        r"|NET/IB ?: (\S+ )?Got async (error )?event ?: .*(error|fatal)"
        r"|NCCL WARN.{0,40}[Cc]onnect to \S+ (failed|returned)|timed out connecting|EADDRINUSE"
        r"|[Aa]ddress already in use|client socket has (timed out|failed to connect) .{0,60}connect"
        r"|RendezvousConnectionError|unhandled system error|ncclSystemError|connectFullMesh failed"
        r"|No route to host|Network is unreachable",
    ),
    (
        Cause.RANK_MISMATCH,
        r"op\.preamble\.length <= op\.nbytes|mismatch between collectives|Received data size doesn't match"
        r"|NET/Socket : peer \S+ message truncated",
    ),
    (Sign.UNREDUCED, r"Expected to have finished reduction|Expected to mark a variable ready only once|UnfinishedStep"),
    # When one rank times out, NCCL has every rank say so, also the slow one that the others were waiting for.
    (
        Sign.VICTIM,
        r"collective timeout from (?!this local rank)|dump debug info, due to collective timeout or exception",
    ),
    (
        Sign.TIMEOUT,
        r"collective operation timeout|Timed out waiting \d+ms|failed to pass monitoredBarrier"
        r"|NCCL operations have failed or timed out|taking the entire process down|Operation timed out"
        r"|Timed out after \d+ seconds waiting for clients|wait timeout after \d+ms|Socket Timeout"
        r"|timed out in (blocking wait|monitoredBarrier)|NCCL (operation timed out|timeout (in|when))"
        r"|watchdog got stuck|ProcessGroupNCCL watchdog hang|Heartbeat monitor timed out"
        r"|collective timeout from this local rank",
    ),
    (
        Cause.ERROR,
        # NCCL's watchdog and the process group pass these on inside a DistBackendError, like a victim's complaint.
        r"device-side assert|illegal (memory access|instruction was)|misaligned address|unspecified launch failure"
        r"|ncclInvalid(Usage|Argument)|Duplicate GPU detected|Ranks are using the same GPU"
        r"|Memory access fault by GPU node|Assertion `.*` failed|shapes cannot be multiplied"
        r"|\b(ModuleNotFound|Import|Assertion|Syntax|Indentation)Error: ",
    ),
    (
        Cause.KILLED,
        r"terminated with signal SIGKILL|Signal 9 \(SIGKILL\)|exitcode: -9\b|killed by signal: (Killed|Terminated)"
        r"|DataLoader worker \(pid\(s\) .*exited unexpectedly|terminated with code -9"
        r"|exits with return code = -9\b|died with <Signals\.SIGKILL",
    ),
    (Sign.RELAYED, r"ChildFailedError|closing signal SIG|SignalException|exits with return code = "),
    (Sign.RELAYED, r"(launch|accelerate_cli)\.py subprocess\.CalledProcessError"),
    (
        Sign.VICTIM,
        r"Connection (closed|reset) by (remote )?peer|gloo/transport"
        r"|tasks? [\d,-]+: Terminated|ncclRemoteError|remote process exited|NCCL communicator was aborted"
        r"|Dist(Backend|Network|Store)Error|unhandled cuda error|Failed to recv"
        r"|Application timeout caused pair closure|dump signal from another rank",
    ),
)


# What a person might say, and so what may be in a transcript, a prompt or a sample that the program prints.
_PLAIN_WORDS = re.compile(
    r"(?i)(?<!CUDA )(?<!HIP )(?<!XPU )out of (shared )?memory(?!: Kill)|insufficient shared memory|resource exhausted"
    r"|fallen off the bus|GPU is lost|No space left on device|Disk quota exceeded|Input/output error|File too large"
    r"|Read-only file system|Stale file handle|cannot be opened|address already in use|No route to host"
    r"|Network is unreachable|Operation timed out|timed out connecting|Connection (closed|reset) by"
    r"|illegal memory access|misaligned address|exceeded memory limit"
)
# These exceptions are about the program's own values, which their messages often quote.
_ABOUT_VALUES = r"(?<!Value)(?<!Key)(?<!Type)(?<!Index)(?<!Assertion)(?<!Attribute)(?<!NotFound)"
_REPORTS_AN_ERROR = re.compile(
    rf"{_ABOUT_VALUES}Error[:(]|Exception:|\b(CUDA|HIP|driver) error|\b(srun|slurmstepd\S*|\]): error:|\] error: "
    r"|\[Errno |what\(\):|NCCL WARN|NVRM|\[[EF]\d* |\bERROR\b ?[]:|-]|^[\w./-]+: (error|cannot|failed|write error)"
    r"|enforce fail|\bgloo\b|\bERROR +\[|^Exception in |\w\.error: |(?i:cuda (runtime error|failure))"
    r"|^[\w./-]+: (line \d+|\S+): "  # the shell's and its tools' way to name the file at fault
)


class Signatures:
    def __init__(self, of_the_site: Iterable[tuple[str, str]] = ()) -> None:
        known: dict[str, Meaning] = {meaning.value: meaning for kind in (Cause, Sign) for meaning in kind}
        self._sites_rows = [(known[name], re.compile(pattern)) for name, pattern in of_the_site]
        self._rows = [(meaning, re.compile(pattern)) for meaning, pattern in _TABLE]
        self._remembered = functools.lru_cache(maxsize=4096)(self._search)  # thousands of ranks print the same lines

    def meaning(self, text: str) -> Meaning | None:
        return self._remembered(text)

    def _search(self, text: str) -> Meaning | None:
        if by_the_site := _first_match(self._sites_rows, text):
            return by_the_site
        meaning = _first_match(self._rows, text)
        if meaning in (None, Sign.BENIGN, Sign.CAUGHT_OOM) or _REPORTS_AN_ERROR.search(text):
            return meaning
        return _first_match(self._rows, _PLAIN_WORDS.sub("", text))


def _first_match(rows: Iterable[tuple[Meaning, re.Pattern[str]]], text: str) -> Meaning | None:
    return next((meaning for meaning, pattern in rows if pattern.search(text)), None)
