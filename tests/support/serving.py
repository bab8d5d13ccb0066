"""What a user's server does to the runtime: it calls from other threads, forks, and stays up for long."""

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil


@contextlib.contextmanager
def repeating(function):
    """Call it again and again from another thread."""
    begun, done = threading.Event(), threading.Event()

    def repeat():
        while not done.is_set():
            begun.set()
            function()

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(repeat)
        begun.wait()
        try:
            yield
        finally:
            done.set()
        calls.result()


def assert_in_a_fork(check):
    """It must neither raise nor hang."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            check()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def assert_flat_memory(call, calls):
    """Counting objects finds one that each call leaks. Over a million calls, resident memory finds a few bytes."""
    process = psutil.Process()

    def after(count):
        for number in range(count):
            call(number)
        gc.collect()
        return sys.getallocatedblocks(), process.memory_info().rss, process.num_fds()

    before, now = after(calls // 10), after(calls)
    objects, resident, descriptors = (late - early for early, late in zip(before, now, strict=True))
    print(f"{calls:,} calls: {objects:+,} objects, {resident:+,} bytes resident")
    assert objects < 2500 and resident < 2 << 20 and descriptors <= 0
