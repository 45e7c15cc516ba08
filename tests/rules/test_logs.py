"""What logs mean. The lines are written for these tests, in the forms that real programs print."""

import random
import tracemalloc

import pytest

from clusterrun.records.causes import Cause
from clusterrun.rules.diagnosis.log_text import clean_lines, examine
from clusterrun.rules.diagnosis.signatures import Signatures
from clusterrun.runs.logs import TAIL_BYTES, logged_ending, read_log

LINES = {
    "out_of_memory": [
        "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.10 GiB. GPU 1 has a total capacity",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 90.00 MiB.",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "gpu7:11:12 [0] include/alloc.h:99 NCCL WARN Cuda failure 2 'out of memory'",
        "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "RuntimeError: CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "Failed to CUDA calloc 10485760 bytes",
        "cuda runtime error (2) : out of memory at THCStorage.cu:58",
        "XlaRuntimeError: RESOURCE_EXHAUSTED: Attempting to reserve 2.00G at the bottom of memory.",
        "\x1b[1;91mRuntimeError: \x1b[0mCUDA out of memory. Tried to allocate \x1b[1;36m2.00\x1b[0m MiB",
    ],
    "host_memory": [
        "slurmstepd: error: Detected 3 oom_kill events in StepId=77.1. Some of the step tasks have been OOM Killed.",
        "srun: error: gpu7: task 3: Out Of Memory",
        "slurmstepd-gpu7: error: StepId=77.1 exceeded memory limit (9 > 8), being killed",
        "slurmstepd: error: StepId=77.1 exceeded virtual memory limit (9 > 8), being killed",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        "MemoryError",
    ],
    "shared_memory": [
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error. It is possible that",
        "RuntimeError: unable to write to file </torch_7_12_0>: No space left on device (28)",
        "NCCL WARN Error: failed to extend /dev/shm/nccl-abc to 4096 bytes",
    ],
    "network": [
        "gpu7:11:12 [0] NCCL WARN NET/OFI Request 0x7f completed with error. RC: 5. Error: Input/output error",
        "gpu7:11:12 [0] NCCL WARN NET/OFI Unable to register memory. RC: -28, Error: No space left on device",
        "gpu7:11:12 [0] misc/ibvwrap.cc:302 NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
        "NCCL WARN NET/IB : Got completion from peer 192.0.2.9<4000> with error 5, opcode 1, len 0",
        "NCCL WARN NET/IB : mlx5_1:1 Got async event : port error",
        "NCCL WARN NET/IB : mlx5_1:1 async fatal event on QP (0x7f00): local access violation work queue error",
        "NCCL WARN NET/IB: Got CQE with error (devIndex=0, req=0x7f00)",
        "NCCL WARN socketPollConnect: connect to 192.0.2.9<4000> returned Connection timed out, exceeded error retry",
        "torch.distributed.DistNetworkError: The server socket has failed to listen. name: EADDRINUSE",
        "[c10d] The client socket has timed out after 900s while trying to connect to (gpu7, 29500).",
    ],
    "hardware": [
        "HW Exception by GPU node-4 (Agent handle: 0x55d0) reason :GPU Hang",
        "  what():  CUDA error: uncorrectable ECC error encountered",
        "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "NVRM: Xid (PCI:0000:17:00): 79, pid=4, GPU has fallen off the bus.",
    ],
    "storage": [
        "OSError: [Errno 28] No space left on device: 'exp/epoch-3.pt'",
        "tar: exp/feats.ark: Cannot write: No space left on device",
        "run.sh: line 12: echo: write error: Disk quota exceeded",
        "2026-01-02 03:04:05,678 ERROR [train.py:91] could not save: No space left on device",
        "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598",
    ],
    "bad_checkpoint": [
        "_pickle.UnpicklingError: pickle data was truncated",
        "RuntimeError: PytorchStreamReader failed reading zip archive: not a ZIP archive",
        "safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer",
    ],
    "error": [
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "  what():  [PG ID 0 Rank 1] Process group watchdog thread terminated with exception: misaligned address",
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    ],
    "timeout": [
        "[F ProcessGroupNCCL.cpp:1] [PG ID 0 Rank 2] ProcessGroupNCCL's watchdog got stuck for 480 seconds without",
        "[E ProcessGroupNCCL.cpp:1] [PG 0 Rank 2] Heartbeat monitor timed out! Process will be terminated",
        "[E ProcessGroupNCCL.cpp:1] Received a dump signal due to a collective timeout from this local rank and we",
        " 7%|# | 9/120 [00:09<01:51][rank2]:[E ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: W",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.",
    ],
    "no_gpu": ["RuntimeError: No CUDA GPUs are available", "RuntimeError: No HIP GPUs are available"],
    "passing_storage": [
        "OSError: [Errno 116] Stale file handle: 'exp/last.pt'",
        "BrokenPipeError: [Errno 108] Cannot send after transport endpoint shutdown",
    ],
    "node_failure": ["srun: error: Task launch for StepId=77.1 failed on node gpu7: Communication connection failure"],
    "killed": [
        "[2026-01-02 03:04:05,6] [ERROR] [launch.py:341:sigkill_handler] ['python'] exits with return code = -9",
        "subprocess.CalledProcessError: Command '['python', 'train.py']' died with <Signals.SIGKILL: 9>.",
    ],
    "relayed": [
        "[2026-01-02 03:04:05,6] [ERROR] [launch.py:341:sigkill_handler] ['python'] exits with return code = 1"
    ],
    "victim": [
        "[E ProcessGroupNCCL.cpp:1] Received a dump signal due to a collective timeout from rank 3 and we will try",
        "[F ProcessGroupNCCL.cpp:1] Terminating the process after attempting to dump debug info, due to collective "
        "timeout or exception.",
        "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.9]:4000",
        "slurmstepd: error: *** STEP 77.1 ON gpu7 CANCELLED AT 2026-01-02T03:04:05 DUE TO TASK FAILURE ***",
    ],
    "caught_oom": [
        "WARNING: ran out of memory, skipping this batch",
        "INFO Caught exception in backward: CUDA out of memory. Tried to allocate 2.00 MiB, will continue.",
    ],
    None: [
        "REF: the old man sang out of memory",
        "hyp 12: THERE IS NO ROUTE TO HOST THE GAMES, an error of judgement",
        "prompt: what does 'No space left on device' mean?",
        "gpu7:11:12 [0] NCCL INFO NET/OFI Failed to find a provider, so sockets are used",
        "INFO Sanity check -- see if any of the batches in epoch 3 would cause OOM.",
        "gpu7:11:12 [0] NCCL INFO Channel 01 : 0[0] -> 1[1] via direct shared memory",
        "NCCL WARN NET/IB : mlx5_1:1 Got async event : client reregistration",
        "NCCL WARN NET/IB : mlx5_1:1 Got non-fatal async event: port error(10)",
        "Warning: expandable_segments: memory mapping failed with OOM on device 0 while trying to map 20971520 bytes",
        "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
        "Failed to CUDA calloc async 24 bytes",
        "[W socket.cpp:697] [c10d] The client socket cannot be initialized (errno: 97 - Address family not supported).",
        "NVRM: Xid (PCI:0000:17:00): 13, Graphics Exception",
        "Maximum memory allocated so far is 9000MB; grad norm is nan, skipping the update",
    ],
}


def findings(text, signatures=None):
    return examine(clean_lines(text.encode()), signatures or Signatures())


@pytest.mark.parametrize(("meaning", "line"), [(meaning, line) for meaning, lines in LINES.items() for line in lines])
def test_a_line(meaning, line):
    assert [incident.meaning.value for incident in findings(line).incidents] == ([meaning] if meaning else [])


def traceback(error, file="train.py"):
    return f'Traceback (most recent call last):\n  File "/a/{file}", line 3, in main\n    step()\n{error}\n'


THEN = "\nDuring handling of the above exception, another exception occurred:\n\n"
OOM, BUG = traceback("RuntimeError: CUDA out of memory."), traceback("KeyError: 'wav'")
VICTIM = traceback("RuntimeError: Connection reset by peer")
LOGS = {
    "noise at the exit": (OOM + "Exception ignored in atexit callback: <f>\n" + BUG, Cause.OUT_OF_MEMORY),
    "an exception that no signature knows is a bug": (BUG, Cause.ERROR),
    "a survived OOM doesn't explain a later bug": (OOM + "going on\n" + BUG, Cause.ERROR),
    "a bug in an OOM's handler": (OOM + THEN + BUG, Cause.OUT_OF_MEMORY),
    "a bug, then a barrier in `finally`": (BUG + THEN + VICTIM, Cause.ERROR),
    "a victim whose clean-up fails": (VICTIM + THEN + BUG, None),
    "a launcher's own traceback comes last": (OOM + traceback("errors.ChildFailedError:"), Cause.OUT_OF_MEMORY),
    "a loader worker's error": (
        traceback("MemoryError: Caught MemoryError in DataLoader worker process 0.")
        + "Original "
        + traceback("MemoryError"),
        Cause.HOST_MEMORY,
    ),
    "an error that quotes a sample": (traceback("ValueError: no audio for 'out of memory'"), Cause.ERROR),
    "a child whose parent has died": (
        traceback("_pickle.UnpicklingError: pickle data was truncated", "spawn.py"),
        None,
    ),
    "accelerate passes on its child's failure": (
        OOM + traceback("subprocess.CalledProcessError: 1", "launch.py"),
        Cause.OUT_OF_MEMORY,
    ),
    "an empty checkpoint": (traceback("EOFError", "serialization.py"), Cause.BAD_CHECKPOINT),
    "an EOFError elsewhere": (traceback("EOFError"), Cause.ERROR),
    "rich's frame and wrapping": (
        "╭── Traceback (most recent call last) ──╮\n│ train.py:3 in main │\n╰──╯\nRuntimeError: CUDA out of \nmemory.",
        Cause.OUT_OF_MEMORY,
    ),
    "two ranks on one GPU are no victims": (
        traceback("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, invalid usage")
        + "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n",
        Cause.ERROR,
    ),
    "the network's warning, then its victim": (
        "NCCL WARN NET/IB : Got async event : port error\n" + VICTIM,
        Cause.NETWORK,
    ),
}


@pytest.mark.parametrize("rule", LOGS)
def test_a_log(rule):
    text, cause = LOGS[rule]
    fault = findings(text).fault
    assert (fault and fault.meaning) == cause


def test_ranks_that_print_at_once_are_told_apart():
    pairs = zip(VICTIM.splitlines(), BUG.splitlines(), strict=True)
    fault = findings("".join(f"[rank0]: {a}\n[rank3]: {b}\n" for a, b in pairs)).fault
    assert (fault.rank, fault.line, fault.traceback) == (3, "KeyError: 'wav'", BUG.strip())


def test_what_was_printed_before_the_last_step_was_survived(tmp_path):
    (tmp_path / "log").write_text(OOM + VICTIM)
    found = read_log(tmp_path / "log", Signatures(), mark=len(OOM))
    assert (found.fault, len(found.earlier_ooms)) == (None, 1)


def test_a_sites_signatures_come_first():
    site = Signatures([("hardware", "CXI error"), ("benign", "retrying: No space left")])
    assert findings("libfabric: CXI error 7", site).fault.meaning is Cause.HARDWARE
    assert findings("retrying: No space left on device", site).fault is None


FILLERS = {
    "binary junk": random.Random(0).randbytes(4 * TAIL_BYTES),
    "one endless line": b"caught 5%|## | 7/140 File " * TAIL_BYTES,
    "a progress bar": b"\r 5%|##   | 7/140 [00:07<02:13]" * TAIL_BYTES,
}


@pytest.mark.parametrize("filler", FILLERS)
def test_a_huge_log_costs_only_its_tail(tmp_path, filler):
    with (tmp_path / "log").open("wb") as log:
        log.seek(2**30)
        log.write(FILLERS[filler] + b"RuntimeError: CUDA out of memory.\n")
    examined = []

    class Counting(Signatures):
        def meaning(self, text):
            examined.append(len(text))
            return super().meaning(text)

    signatures = Counting()
    tracemalloc.start()
    found = read_log(tmp_path / "log", signatures)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "out of memory" in found.incidents[-1].line
    assert sum(examined) <= TAIL_BYTES
    assert max(examined) < 1500
    assert peak < 40 * TAIL_BYTES


ENDINGS = {
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 ***": Cause.CANCELLED,
    "[03:04:05.1] error: *** JOB 7 ON n1 CANCELLED AT 03:04:05 DUE to SIGNAL Terminated ***": Cause.CANCELLED,
    "slurmstepd-n1: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***": Cause.TIME_LIMIT,
    "[03:04:05.1] error: *** JOB 7 ON n1 CANCELLED AT 03:04:05 DUE TO PREEMPTION ***": Cause.PREEMPTED,
    "clusterrun: Stopped: rank 0 failed: slurmstepd: error: DUE TO PREEMPTION": None,
}


@pytest.mark.parametrize("line", ENDINGS)
def test_how_slurm_ended_this_allocation(tmp_path, line):
    earlier = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO JOB REQUEUE ***\n"
    (tmp_path / "log").write_text(f"{earlier}{line}\n")
    found = logged_ending(tmp_path / "log", len(earlier))
    assert (found and found.cause) == ENDINGS[line]


def test_a_long_warning_is_quoted_from_its_beginning():
    bar = "Epoch 3: 50%|" + "#" * 300 + "|"
    long = f"{bar} UserWarning: the rate is too high, " + "and so on, " * 50
    first, second = examine(["a.py:1: UserWarning: a short one", long], Signatures()).warnings
    assert first == "a.py:1: UserWarning: a short one"
    assert second.startswith("UserWarning: the rate is too high, and so on") and second.endswith("...")
