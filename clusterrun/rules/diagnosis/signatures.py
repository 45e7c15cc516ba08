"""What a line in a log means. One table, which a site's cluster file extends at the top."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable

from clusterrun.probe.oom import ABSURD_SIZE
from clusterrun.records.causes import Cause


class Sign(enum.Enum):
    """Lines that mean something, but name no cause."""

    BENIGN = "benign"
    CAUGHT_OOM = "caught_oom"  # the program dealt with it; evidence only if a hang follows
    VICTIM = "victim"  # what an innocent rank prints when a peer fails
    RELAYED = "relayed"  # a launcher says that one of its ranks failed
    TIMEOUT = "timeout"  # a victim that gave up waiting
    UNREDUCED = "unreduced"  # DDP's complaint after an abandoned step, or about unused parameters


Meaning = Cause | Sign

# The first match wins.
_TABLE: tuple[tuple[Meaning, str], ...] = (
    (Cause.TIME_LIMIT, r"DUE TO TIME LIMIT|this job is timed-out"),
    (Cause.PREEMPTED, r"DUE TO PREEMPTION|this job is preempted"),
    (Cause.NODE_FAILURE, r"DUE TO NODE FAILURE|srun: error: Node failure on"),
    (Cause.REQUEUED, r"DUE TO JOB REQUEUE"),
    (Sign.VICTIM, r"DUE TO TASK FAILURE"),
    (Cause.CANCELLED, r"\*\*\* (JOB|STEP) \S+ (ON \S+ )?CANCELLED AT \S+ (\*\*\*|DUE to SIGNAL)"),
    (Sign.TIMEOUT, ABSURD_SIZE),
    (Sign.BENIGN, r"would cause OOM|OOM is not an error|NCCL INFO|(allocation|mapping) failed with OOM on device"),
    (
        Sign.CAUGHT_OOM,
        r"(?i)(warning|caught|skip).{0,120}(out of memory|\bOOM\b)|(out of memory|\bOOM\b).{0,400}(skip|will continue)"
        r"|recover from OOM",
    ),
    (
        Cause.SHARED_MEMORY,
        r"killed by signal: Bus error|bus error encountered in worker|(insufficient|out of) shared memory"
        r"|unable to (write to|resize|mmap|open shared memory object|allocate shared memory).{0,60}</?torch_"
        r"|failed to extend /dev/shm|while creating shared memory segment",
    ),
    (
        Cause.HOST_MEMORY,
        r"oom[-_]kill event|task \d+: Out Of Memory|[Ee]xceeded (job |step |virtual )?memory limit|Out of memory: Kill"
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
        r"|peer GPU memory over nvlink or a hardware error|(CUDA error|Error 802): system not yet initialized",
    ),
    (
        Cause.STORAGE,
        r"No space left on device|Disk quota exceeded|Input/output error|Read-only file system|Stale file handle"
        r"|File too large|PytorchStreamWriter failed|inline_container.cc:\d+\] \. unexpected pos"
        r"|File \S.* cannot be opened",
    ),
    (
        Cause.BAD_CHECKPOINT,
        r"PytorchStreamReader failed|storage has wrong (byte )?size|unexpected EOF, expected \d+ more bytes"
        r"|serialization\.py.*(EOFError|pickle data was truncated|invalid load key|Unsupported operand|\[Errno 22\])"
        r"|EOFError: Ran out of input|Error while deserializing header|no checkpoint can be loaded",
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
    (
        Sign.TIMEOUT,
        r"collective operation timeout|Timed out waiting \d+ms|failed to pass monitoredBarrier"
        r"|NCCL operations have failed or timed out|taking the entire process down|Operation timed out"
        r"|Timed out after \d+ seconds waiting for clients|wait timeout after \d+ms|Socket Timeout"
        r"|timed out in (blocking wait|monitoredBarrier)|NCCL (operation timed out|timeout (in|when))"
        r"|watchdog got stuck|ProcessGroupNCCL watchdog hang|Heartbeat monitor timed out"
        r"|dump signal due to a collective timeout",
    ),
    (
        Cause.ERROR,
        # NCCL's watchdog and the process group pass these on inside a DistBackendError, like a victim's complaint.
        r"device-side assert|illegal (memory access|instruction was)|misaligned address|unspecified launch failure"
        r"|ncclInvalid(Usage|Argument)|Duplicate GPU detected|Ranks are using the same GPU"
        r"|Assertion `.*` failed|shapes cannot be multiplied"
        r"|\b(ModuleNotFound|Import|Assertion|Syntax|Indentation)Error: ",
    ),
    (
        Cause.KILLED,
        r"terminated with signal SIGKILL|Signal 9 \(SIGKILL\)|exitcode: -9\b|killed by signal: (Killed|Terminated)"
        r"|DataLoader worker \(pid\(s\) .*exited unexpectedly|terminated with code -9",
    ),
    (Sign.RELAYED, r"ChildFailedError|closing signal SIG|SignalException"),
    (
        Sign.VICTIM,
        r"Connection (closed|reset) by (remote )?peer|gloo/transport"
        r"|tasks? [\d,-]+: Terminated|ncclRemoteError|remote process exited|NCCL communicator was aborted"
        r"|Dist(Backend|Network|Store)Error|unhandled cuda error|Failed to recv"
        r"|Application timeout caused pair closure|dump signal from another rank",
    ),
)


class Signatures:
    def __init__(self, of_the_site: Iterable[tuple[str, str]] = ()) -> None:
        known: dict[str, Meaning] = {meaning.value: meaning for kind in (Cause, Sign) for meaning in kind}
        rows = [(known[name], pattern) for name, pattern in of_the_site] + list(_TABLE)
        self._rows = [(meaning, re.compile(pattern)) for meaning, pattern in rows]
        self._remembered = functools.lru_cache(maxsize=4096)(self._search)  # thousands of ranks print the same lines

    def meaning(self, text: str) -> Meaning | None:
        return self._remembered(text)

    def _search(self, text: str) -> Meaning | None:
        return next((meaning for meaning, pattern in self._rows if pattern.search(text)), None)
