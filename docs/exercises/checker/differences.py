"""Say how a result differs from the right one, and show the inputs."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array

from jax_transformer import Config, Context, Recipe

from .probes import Facts

_ARRAYS = (Array, np.ndarray, np.generic, int, float, list)


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "an array" if hasattr(value, "shape") else f"a {type(value).__name__}"


def _table(name: str, yours: np.ndarray, right: np.ndarray, is_off: np.ndarray) -> str:
    """The first rows that differ, yours beside the right ones."""
    first = max(0, int(np.argwhere(is_off)[0, -1]) - 3)
    columns = slice(first, first + 6)
    part = f"{first}:{first + 6}" if right.shape[-1] > 6 or first else ":"
    lines = [["", "yours", "right"]]
    for index in list(map(tuple, np.argwhere(is_off[..., columns].any(-1))))[:4]:
        place = ", ".join([*map(str, index), part])
        numbers = (" ".join(f"{x:.5g}" for x in A[index][columns]) for A in (yours, right))
        lines.append([f"[{place}]", *(f"[{text}]" for text in numbers)])
    widths = [max(len(line[column]) for line in lines) for column in (0, 1)]
    rows = [f"  {place:{widths[0]}}  {a:{widths[1]}}  {b}" for place, a, b in lines]
    if np.isnan(yours).any():
        rows.append(
            "A NaN comes from 0 / 0, inf / inf or inf - inf. Does an exp overflow or give 0?"
        )
    return "\n".join([f"{name} differs in {is_off.sum()} of {is_off.size} entries:", *rows])


def _of_arrays(name: str, yours: np.ndarray, right: np.ndarray, tolerance: float) -> Iterator[str]:
    if yours.shape != right.shape:
        yield f"{name} has the shape {yours.shape}, and should have {right.shape}."
    elif yours.dtype.kind not in ("iu" if right.dtype.kind in "iu" else right.dtype.kind):
        yield f"{name} has the dtype {yours.dtype}, and should have {right.dtype}."
    else:
        largest = np.abs(right[np.isfinite(right)], dtype=float).max(initial=0)
        slack = tolerance * largest if right.dtype.kind == "f" else 0
        is_off = ~np.isclose(yours, right, rtol=0, atol=slack, equal_nan=True)
        if is_off.any() and right.ndim == 0:
            yield f"{name} is {yours!s}, and should be {right!s}."
        elif is_off.any():
            yield _table(name, yours, right, is_off)


def _of_anything(name: str, yours: Any, right: Any, tolerance: float) -> Iterator[str]:
    fields = getattr(right, "_fields", None)
    if isinstance(right, dict) and isinstance(yours, dict):
        extra = [f"has {key!r}, which does not belong" for key in yours if key not in right]
        missing = [f"lacks {key!r}" for key in right if key not in yours]
        if extra or missing:
            yield f"{name} {', and '.join(extra[:1] + missing[:1])}."
        for key in filter(yours.__contains__, right):
            yield from _of_anything(f"{name}[{key!r}]", yours[key], right[key], tolerance)
    elif fields and getattr(yours, "_fields", None) == fields:
        for field, own, wanted in zip(fields, yours, right, strict=True):
            yield from _of_anything(f"{name}.{field}", own, wanted, tolerance)
    elif type(right) is tuple and isinstance(yours, tuple | list) and len(yours) == len(right):
        for i, wanted in enumerate(right):
            yield from _of_anything(f"{name}[{i}]", yours[i], wanted, tolerance)
    elif isinstance(right, str):
        if yours != right:
            yield f"{name} is made with\n  {yours}\nand should be made with\n  {right}"
    elif isinstance(right, _ARRAYS) and isinstance(yours, _ARRAYS):
        yield from _of_arrays(name, np.asarray(yours), np.asarray(right), tolerance)
    else:
        yield f"{name} is {_kind(yours)}, and should be {_kind(right)}."


def difference(names: list[str], yours: Any, right: Any, tolerance: float) -> str | None:
    """The first difference in words, or None if there is none. `names` are those of the results."""
    if yours is None:
        return "It returns None. Is a `return` missing?"
    if isinstance(right, Facts):
        parts = [(name, yours[name], right[name]) for name in right]
    elif len(names) == 1:
        parts = [(names[0], yours, right)]
    elif type(yours) in (tuple, list) and len(yours) == len(names):
        parts = list(zip(names, yours, right, strict=True))
    else:
        return f"It returns {_kind(yours)}, and should return {', '.join(names)}."
    return next((text for part in parts for text in _of_anything(*part, tolerance)), None)


def _inputs(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, Context):
        if len(value.variables) > 3:
            yield f"{name} has {len(value.variables)} random variables"
        else:
            yield from _inputs(f"{name}.variables", value.variables)
    elif isinstance(value, dict):
        for key in value:
            yield from _inputs(f"{name}[{key!r}]", value[key])
    elif hasattr(value, "_fields"):
        for field in value._fields:
            yield from _inputs(f"{name}.{field}", getattr(value, field))
    elif isinstance(value, tuple):
        for i, part in enumerate(value):
            yield from _inputs(f"{name}[{i}]", part)
    elif isinstance(value, np.ndarray) and value.size > 64:
        yield f"{name} has the shape {value.shape}"
    elif isinstance(value, np.ndarray):
        text = np.array2string(value + 0, separator=", ", formatter={"all": "{:.4g}".format})
        yield f"{name} = {' '.join(text.split())}"
    elif isinstance(value, int | float | np.generic | Config | Recipe):
        yield f"{name} = {value}"


def inputs(names: list[str], args: list[Any]) -> str:
    lines = [line for pair in zip(names, args, strict=False) for line in _inputs(*pair)]
    wrap = textwrap.TextWrapper(96, initial_indent="  ", subsequent_indent="      ")
    return "\n".join(["With these inputs:", *map(wrap.fill, lines)])
