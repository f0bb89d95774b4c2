"""Keeping the hosts of a pod in step. To agree, all must make the same calls in one order."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpu_utils import require

from . import chips

_has_tpu = cache(lambda: chips.has_tpu())


_is_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """For work that needs no device and no other host, so that nothing starts JAX."""
    before = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(before)


def host_count() -> int:
    """Where there can be no pod, this does not start JAX, so its devices can still be chosen."""
    may_be_pod = jax.distributed.is_initialized() or _has_tpu()
    return jax.process_count() if may_be_pod and not _is_alone.get() else 1


def is_pod() -> bool:
    return jax.distributed.is_initialized() and host_count() > 1


def host_index() -> int:
    return jax.process_index() if host_count() > 1 else 0


def from_all_hosts(value: Any) -> list[Any]:
    """Every host's `value`, a small thing that fits in JSON, in the order of the hosts."""
    if host_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = multihost_utils.process_allgather(np.int32(len(data))).max()
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def broadcast(tree: Any, host: int) -> Any:
    """The arrays of `host`, on every host. The others pass arrays of the same shapes."""
    if host_count() == 1:
        return tree

    def send(A: Any) -> np.ndarray:  # one at a time, so that the devices never hold them all
        return np.array(multihost_utils.broadcast_one_to_all(A, is_source=host_index() == host))

    return jax.tree.map(send, tree)


@contextmanager
def together() -> Iterator[None]:
    """If the block fails on one host, raise on all, so that none waits for it for ever."""
    try:
        yield
    except Exception as error:
        if jax.distributed.is_initialized():
            from_all_hosts(str(error) or repr(error))
        raise
    for host, problem in enumerate(from_all_hosts(None)):
        require(problem is None, f"on host {host}: {problem}")
