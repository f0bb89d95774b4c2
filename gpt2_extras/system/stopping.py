"""Signals that ask a run to save and stop, on one host or on a pod."""

import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jax.experimental import multihost_utils

from .hosts import host_count

# JAX picks the step to stop at from each host's count, which it takes to be 0 until it is told.
# A resumed run's own steps would be past that already, so count this process's.
_steps_here = itertools.count(1)


@contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Turn Ctrl-C, SIGTERM and a hang-up into a question for after every step: shall we stop?"""
    in_pod = host_count() > 1
    asked = []

    def on_signal(number: int, frame: object) -> None:
        asked.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
        if in_pod:
            os.kill(os.getpid(), signal.SIGTERM)

    def shall_stop(step: int) -> bool:
        if in_pod:  # JAX catches SIGTERM itself, and has all hosts agree on a step
            return multihost_utils.reached_preemption_sync_point(next(_steps_here))
        return bool(asked)

    numbers = [signal.SIGINT] if in_pod else [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield shall_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
