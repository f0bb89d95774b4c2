"""Ways to call a function. Each gives its result, or else some Facts about what it did."""

import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax import Array

from jax_transformer import Context

Function = Callable[..., Any]
ARRAYS = np.ndarray, np.generic, Array


class Facts(dict[str, Any]):
    """What a probe found, each under words that a message can quote."""


class Words(str):
    """A fact that is either the same as the right one, or is not."""


class Listing(Words):
    """Words of several lines, which are shown beside the right ones."""


class Mistake(Exception):
    """One that needs no comparison with the right answer. Its text is the whole explanation."""


def insist(condition: object, sentence: str) -> None:
    if not condition:
        raise Mistake(sentence)


def mapped(change: Function, value: Any, name: str = "") -> Any:
    """A copy with `change(name, leaf)` for each leaf. Unlike jax.tree.map, it does not sort."""
    if isinstance(value, Context):
        return replace(value, variables=mapped(change, value.variables, f"{name}.variables"))
    if isinstance(value, dict):
        return {key: mapped(change, part, f"{name}[{key!r}]") for key, part in value.items()}
    if hasattr(value, "_fields"):
        parts = value._asdict().items()
        return type(value)(*(mapped(change, part, f"{name}.{key}") for key, part in parts))
    if isinstance(value, tuple | list):
        return type(value)(mapped(change, part, f"{name}[{i}]") for i, part in enumerate(value))
    return change(name, value)


def leaves(value: Any, name: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    mapped(found.__setitem__, value, name)
    return found


def of_arrays(function: Function, args: Any) -> tuple[Function, dict[str, Any]]:
    """The same call as a function of one dict of arrays, which JAX can transform, and that dict."""
    arrays = {name: A for name, A in leaves(args).items() if isinstance(A, ARRAYS)}
    return lambda arrays: function(*mapped(arrays.get, args)), arrays


def copies(args: Any) -> Any:
    """JAX's own arrays, which the function may even donate."""
    return mapped(lambda _, A: jax.device_put(A.copy()) if isinstance(A, ARRAYS) else A, args)


def plain(function: Function, *args: Any) -> Any:
    given = copies(args)
    before = leaves(given)
    result = function(*given)
    after = leaves(given)
    insist(
        after.keys() == before.keys() and all(after[name] is before[name] for name in before),
        "It changes a dict or a list that it was given, so the caller's old values are lost. "
        "Work on a new one.",
    )
    return result


def in_time(function: Function, *args: Any) -> Any:
    """A plain call, but one that ends. A breakpoint takes the count away."""
    lines = 0

    def count(frame: FrameType, *_: Any) -> Any:
        nonlocal lines
        if frame.f_globals.get("__name__", "").startswith("numpy"):
            return None
        lines += 1
        if lines > 2_000_000:
            raise Mistake(
                f"It does not end: it is still in `{frame.f_code.co_name}`, at line "
                f"{frame.f_lineno}. Look for a loop with a turn in which nothing changes."
            )
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        return plain(function, *args)
    finally:
        if sys.gettrace() in (count, None):
            sys.settrace(before)


def with_jit_off(function: Function, *args: Any) -> Any:
    with jax.disable_jit():
        return plain(function, *args)


def jitted(function: Function, *args: Any) -> Any:
    call, arrays = of_arrays(function, args)
    return jax.jit(call)(arrays)


def differentiated(function: Function, *args: Any) -> Facts:
    call, arrays = of_arrays(function, args)
    floats = {name: A for name, A in arrays.items() if A.dtype == np.float32}

    def total(floats: dict, arrays: dict) -> tuple[Array, Array]:
        result = call(arrays | floats)
        weights = np.cos(np.arange(result.size)).reshape(result.shape)  # so that nothing cancels
        return (result * weights).sum(), result

    grads, result = jax.jit(jax.grad(total, has_aux=True))(floats, arrays)
    return Facts(
        {"the result": result} | {f"the gradient by args{name}": grads[name] for name in grads}
    )
