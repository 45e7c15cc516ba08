"""The one way to start a thread inside the user's program.

The sampler, the rescue thread, the SIGTERM watcher and the loader workers' watcher are all `SideThread`s. The program
must not notice them, least of all when it exits. Once the interpreter is finalizing, Python ends any thread that asks
for the GIL by unwinding its stack. If that stack holds C++ code, such as a call into torch or a tensor's destructor,
the process aborts with "terminate called without an active exception". Two things prevent that:

1. A side thread holds a lock while it works, and gives it up while it rests. After the program's last exit handler,
   the exiting thread takes all these locks and keeps them, so no side thread begins any more work.
2. Exit waits only `EXIT_WAIT_SECONDS` for the locks, since a save may be stuck on dead storage. A thread that is still
   at work then is put to sleep for good, and not unwound, when it next asks for the GIL.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import os
import signal
import time
from typing import Callable, Iterator, TypeVar

EXIT_WAIT_SECONDS = 2.0

# Signals are the program's. Those that a thread causes itself stay unblocked, so that faulthandler can report them.
_BLOCKED_SIGNALS = signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_CLEANUP_RECORD_BYTES = 256  # more than any C library's record of a cleanup handler

_Result = TypeVar("_Result")
_work_locks: set[_thread.LockType] = set()


class SideThread:
    """Calls `run` with this object on a new thread, which is absent from `threading.enumerate()`.

    The constructor returns once the thread runs, because by the time it is needed there may be no memory to start it.
    """

    def __init__(self, run: Callable[[SideThread], None]) -> None:
        self._run = run
        self._working = _thread.allocate_lock()
        self._started = _thread.allocate_lock()
        self._started.acquire()
        _thread.start_new_thread(self._main, ())
        if not self._started.acquire(timeout=60):
            raise RuntimeError("a new thread did not start")

    def rest(self, wait: Callable[..., _Result], *args: object) -> _Result:
        """Call `wait`, which only blocks, without holding up the program's exit. Never returns after that exit."""
        self._working.release()
        try:
            return wait(*args)
        finally:
            self._working.acquire()

    def _main(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)
        with _sleeping_instead_of_unwinding(), self._working:
            _work_locks.add(self._working)
            self._started.release()
            try:
                self._run(self)
            finally:
                del self._run  # it may hold the last reference to tensors, and freeing those is work in C++ too
                _work_locks.discard(self._working)


@contextlib.contextmanager
def _sleeping_instead_of_unwinding() -> Iterator[None]:
    """Within this, `pthread_exit` on this thread never gets as far as unwinding its stack.

    It makes `pause` the thread's cleanup handler. glibc runs a handler whose record is not on the stack before it
    unwinds the first frame, and with signals blocked `pause` does not return.
    """
    libc = ctypes.PyDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or not hasattr(libc, "_pthread_cleanup_push"):
        yield
        return
    # From malloc, because Python's own memory may be gone by the time the record is read.
    libc.malloc.restype = ctypes.c_void_p
    record = ctypes.c_void_p(libc.malloc(_CLEANUP_RECORD_BYTES))
    if not record:
        raise MemoryError
    libc._pthread_cleanup_push(record, libc.pause, None)
    try:
        yield
    finally:
        libc._pthread_cleanup_pop(record, 0)
        libc.free(record)


class _StopAtExit:
    """Stops the side threads after every exit handler has run, whenever that handler was registered.

    Handlers can hang, as when multiprocessing joins a stuck child, and the sampler should see that. `atexit` lets go
    of its handlers once it has called them all, so the work is done in `__del__`.
    """

    def __init__(self) -> None:
        self._exiting = False  # it stays so if the handlers are only cleared, as in a child of multiprocessing

    def __call__(self) -> None:
        self._exiting = True

    def __del__(self) -> None:
        if self._exiting:
            deadline = time.monotonic() + EXIT_WAIT_SECONDS
            for lock in list(_work_locks):
                lock.acquire(timeout=max(0, deadline - time.monotonic()))


atexit.register(_StopAtExit())
os.register_at_fork(after_in_child=_work_locks.clear)  # the child has none of the threads
