"""Set a result beside the right one, part by part."""

import re
import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from jax_transformer import Config

from .probes import ARRAYS, Facts, Listing, Words

_NUMBERS = *ARRAYS, int, float


class Part(NamedTuple):
    """One array or text of a result."""

    name: str
    axes: str  # a letter for each, if they are known
    yours: Any
    right: Any
    slack: float = 0  # by which an entry may differ
    problem: str = ""  # if it is not even the right kind of thing

    @property
    def is_off(self) -> np.ndarray:
        return ~np.isclose(self.yours, self.right, rtol=0, atol=self.slack, equal_nan=True)

    @property
    def is_comparable(self) -> bool:
        """Entry by entry."""
        is_array = isinstance(self.right, np.ndarray) and not self.problem
        return is_array and self.yours.shape == self.right.shape

    @property
    def is_wrong(self) -> bool:
        if self.is_comparable:
            return bool(self.is_off.any())
        return bool(self.problem) or isinstance(self.right, np.ndarray)


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None:
        return "None"
    if isinstance(value, Listing):
        return "a Program"
    return "an array" if hasattr(value, "dtype") else f"a {type(value).__name__}"


def _of_arrays(
    name: str, axes: str, yours: np.ndarray, right: np.ndarray, tolerance: float
) -> Part:
    if yours.dtype.kind not in ("iu" if right.dtype.kind in "iu" else right.dtype.kind):
        problem = f"{name} has the dtype {yours.dtype}, and should have {right.dtype}."
        return Part(name, axes, yours, right, problem=problem)
    if yours.dtype.kind in "iu" and right.max(initial=0) > np.iinfo(yours.dtype).max:
        problem = f"{name} has the dtype {yours.dtype}, which cannot hold {right.max()}."
        return Part(name, axes, yours, right, problem=problem)
    largest = np.abs(right[np.isfinite(right)], dtype=float).max(initial=0)
    slack = tolerance * largest if right.dtype.kind == "f" else 0
    return Part(name, axes if len(axes) == right.ndim else "", yours, right, slack)


def _first_difference(yours: Any, right: Any) -> int:
    pairs = enumerate(zip(yours, right, strict=False))
    return next((i for i, (a, b) in pairs if np.any(a != b)), min(len(yours), len(right)))


def _of_sequences(name: str, yours: Any, right: Any) -> Part:
    """Two lists or two texts."""
    at = _first_difference(yours, right)
    if at == len(yours) == len(right):
        return Part(name, "", yours, right)
    if at == len(yours):
        problem = f"{name} is right as far as it goes, but its end is missing."
    elif at == len(right):
        problem = f"{name} is too long: it should have ended before index {at}."
    else:
        problem = f"{name} has {yours[at]!r} at index {at}, and should have {right[at]!r}."
    return Part(name, "", yours, right, problem=problem)


def _parts(name: str, axes: str, yours: Any, right: Any, tolerance: float) -> Iterator[Part]:
    fields = getattr(right, "_fields", None)
    if isinstance(right, dict) and isinstance(yours, dict):
        extra = [f"has {key!r}, which does not belong" for key in yours if key not in right]
        missing = [f"lacks {key!r}" for key in right if key not in yours]
        if extra or missing:
            problem = f"{name} {', and '.join(extra[:1] + missing[:1])}."
            yield Part(name, "", None, None, problem=problem)
        for key in filter(yours.__contains__, right):
            yield from _parts(f"{name}[{key!r}]", axes, yours[key], right[key], tolerance)
    elif fields and getattr(yours, "_fields", None) == fields:
        for field, own, wanted in zip(fields, yours, right, strict=True):
            yield from _parts(f"{name}.{field}", axes, own, wanted, tolerance)
    elif type(right) is tuple and isinstance(yours, tuple | list) and len(yours) == len(right):
        for i, wanted in enumerate(right):
            yield from _parts(f"{name}[{i}]", axes, yours[i], wanted, tolerance)
    elif isinstance(right, Listing) and isinstance(yours, Listing):
        yield Part(name, "", yours, right, problem=f"{name} differs." * (yours != right))
    elif type(right) is Words:
        problem = f"{name} is {yours}, and should be {right}." * (yours != right)
        yield Part(name, "", None, None, problem=problem)
    elif isinstance(right, str | list) and type(yours) is type(right):
        yield _of_sequences(name, yours, right)
    elif isinstance(right, _NUMBERS) and isinstance(yours, (*_NUMBERS, list)):
        if type(right) in (int, float) and isinstance(yours, int | float | np.integer):
            yours, right = float(yours), float(right)
        yield _of_arrays(name, axes, np.asarray(yours), np.asarray(right), tolerance)
    else:
        problem = f"{name} is {_kind(yours)}, and should be {_kind(right)}."
        yield Part(name, "", None, None, problem=problem)


def compared(returns: list[str], yours: Any, right: Any, tolerance: float) -> list[Part]:
    """`returns` names the results. A name such as dQ_bhtk is shown as dQ, and gives the axes."""
    names = [name.replace("result", "the result").partition("_")[::2] for name in returns]
    if yours is None and right is not None:
        return [Part("", "", None, None, problem="It returns None. Is a `return` missing?")]
    if right is None:
        return []
    if isinstance(right, Facts):
        results = [(name, "", yours[name], right[name]) for name in right if name in yours]
    elif len(names) == 1:
        results = [(*names[0], yours, right)]
    elif isinstance(yours, tuple | list) and len(yours) == len(names):
        results = [(*name, a, b) for name, a, b in zip(names, yours, right, strict=True)]
    else:
        problem = f"It returns {_kind(yours)}, and should return {', '.join(dict(names))}."
        return [Part("", "", None, None, problem=problem)]
    return [part for result in results for part in _parts(*result, tolerance)]


def numbers(part: Part) -> str:
    """The first rows that differ, yours beside the right ones."""
    name, _, yours, right, *_ = part
    name = re.sub("^the ", "The ", name)
    if isinstance(right, Listing):
        pairs = list(zip_longest(*(text.split("\n") for text in (yours, right)), fillvalue=""))
        width = max(len(own) for own, _ in pairs) + 4
        return "\n".join(f"  {a:{width}}{b}".rstrip() for a, b in [("yours", "right"), *pairs])
    if isinstance(right, str | list):
        first = max(0, _first_difference(yours, right) - 6)
        around = f", from index {first}" * (first > 0 or len(right) > 12)
        return (
            f"  yours{around}: {yours[first : first + 12]!r}\n  right{around}: "
            f"{right[first : first + 12]!r}"
        )
    if not part.is_comparable:
        return ""
    if right.ndim == 0:
        return f"{name} is {yours:.7g}, and should be {right:.7g}."
    first = max(0, int(np.argwhere(part.is_off)[0, -1]) - 3)
    columns = slice(first, first + 6)
    shown = f"{first}:{min(first + 6, right.shape[-1])}" if right.shape[-1] > 6 or first else ":"
    lines = [["", "yours", "right"]]
    for index in list(map(tuple, np.argwhere(part.is_off[..., columns].any(-1))))[:3]:
        place = ", ".join([*map(str, index), shown])
        texts = (" ".join(f"{x:.5g}" for x in A[index][columns]) for A in (yours, right))
        lines.append([f"[{place}]", *(f"[{text}]" for text in texts)])
    widths = [max(len(line[column]) for line in lines) for column in (0, 1)]
    rows = [f"  {place:{widths[0]}}  {a:{widths[1]}}  {b}" for place, a, b in lines]
    return "\n".join([f"{name} differs in {part.is_off.sum()} of {right.size} entries:", *rows])


def inputs(title: str, values: dict[str, Any]) -> str:
    """Nothing, unless they are few and small enough to read."""
    lines = []
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            value = np.array2string(value + 0, separator=", ", formatter={"all": "{:.4g}".format})
            lines.append(f"{name} = " + re.sub(r"\s+", " ", value))
        elif isinstance(value, Config):
            sizes = (f"{field}={n}" for field, n in vars(value).items() if field.startswith("n_"))
            lines.append(f"{name} = Config({', '.join(sizes)})")
        else:
            lines.append(f"{name} = {value!r}")
    if not 0 < len("".join(lines)) < 700:
        return ""
    wrap = textwrap.TextWrapper(96, initial_indent="  ", subsequent_indent="      ")
    return "\n".join([title, *map(wrap.fill, lines)])
