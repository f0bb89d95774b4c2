"""How a wrong array relates to the right one. Each finding here states only what was measured."""

import math
from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations

import numpy as np

from .differences import Part
from .failure import Known
from .findings import Finding, Kind

AXES = {  # what one index along an axis is, by its letter
    "b": "row",
    "t": "position",
    "s": "key position",
    "h": "head",
    "k": "channel",
    "d": "channel",
    "v": "token",
}


def close(A: np.ndarray, B: np.ndarray) -> bool:
    if A.shape != B.shape or not (np.isfinite(A).all() and np.isfinite(B).all()):
        return False
    return bool(abs(A - B).max(initial=0) <= 2e-4 * abs(B).max(initial=0)) and bool(B.any())


def factor(A: np.ndarray, B: np.ndarray) -> float:
    """The number c for which A is c times B, or 0 if there is none."""
    c = float((A * B).sum() / (B * B).sum()) if A.shape == B.shape and B.any() else 0.0
    return c if math.isfinite(c) and close(A, c * B) else 0.0


def _axis(part: Part, axis: int) -> str:
    return f"the axis {part.axes[axis]}" if part.axes else f"axis {axis}"


def _meaning(c: float, known: Known) -> list[Finding]:
    """Which of this case's numbers c is, if any."""
    candidates = {words: value for words, value in known.items() if value > 0 and value != 1}
    names = [words for words, value in candidates.items() if math.isclose(c, value, rel_tol=3e-4)]
    for form, power in ("the root of {}", 0.5), ("the square of {}", 2):
        names = names or [
            form.format(words)
            for words, value in candidates.items()
            if "width" in words and math.isclose(c, value**power, rel_tol=3e-4)
        ]
    return [Finding(Kind.MEANING, number=c, meaning=" and also ".join(names[:2]))] if names else []


def scaled(name: str, c: float, known: Known) -> list[Finding]:
    if math.isclose(c, -1, rel_tol=3e-4):
        return [Finding(Kind.SIGN, name=name)]
    divisor = 1 / abs(c)
    of_factor, of_divisor = _meaning(abs(c), known), _meaning(divisor, known)
    is_fraction = of_divisor or (
        divisor > 1 and math.isclose(divisor, round(divisor), rel_tol=3e-4)
    )
    if of_factor or not is_fraction:
        return [Finding(Kind.MULTIPLE, name=name, factor=c), *of_factor]
    return [
        Finding(Kind.FRACTION, name=name, sign="minus " * (c < 0), divisor=divisor),
        *of_divisor,
    ]


def _of_other_shape(yours: np.ndarray, right: np.ndarray) -> Iterator[Finding]:
    for order in permutations(range(yours.ndim)) if yours.ndim <= 5 else ():
        if close(yours.transpose(order), right):
            yield Finding(Kind.TRANSPOSED)
    if yours.size == right.size and close(yours.ravel(), right.ravel()):
        yield Finding(Kind.RESHAPED)
    for kind, big, small in (Kind.NOT_REDUCED, yours, right), (Kind.REDUCED, right, yours):
        for axes in (
            some for n in range(big.ndim) for some in combinations(range(big.ndim), n + 1)
        ):
            listed = f"{'axes' if axes[1:] else 'axis'} {' and '.join(map(str, axes))}"
            total = big.sum(axes)
            for verb, A in ("sum", total), ("mean", total * total.size / max(big.size, 1)):
                if close(A.squeeze(), small.squeeze()):
                    yield Finding(kind, verb=verb, axes=listed)


def _rearranged(part: Part, yours: np.ndarray, right: np.ndarray) -> Iterator[Finding]:
    for a, b in combinations(range(right.ndim), 2):
        if close(yours.swapaxes(a, b), right):
            yield Finding(Kind.SWAPPED, name=part.name, one=_axis(part, a), other=_axis(part, b))
    for axis in (axis for axis, n in enumerate(right.shape) if n > 2):
        A, B = np.moveaxis(yours, axis, 0), np.moveaxis(right, axis, 0)
        for when, pair in ("late", (A[1:], B[:-1])), ("early", (A[:-1], B[1:])):
            if close(*pair):
                yield Finding(Kind.SHIFTED, name=part.name, when=when, axis=_axis(part, axis))
    if close(np.sort(yours, None), np.sort(right, None)):
        yield Finding(Kind.REORDERED, name=part.name)


def _by_an_input(
    name: str, yours: np.ndarray, right: np.ndarray, others: dict
) -> Iterator[Finding]:
    for other, A in others.items():
        if close(yours, A):
            yield Finding(Kind.JUST_ANOTHER, name=name, other=other)
    for other, A in others.items():
        for shaped in A, A[..., None]:
            if shaped.ndim > right.ndim or right.size < 4 or A.size < 2:
                continue
            if any(
                n not in (1, m) for n, m in zip(shaped.shape[::-1], right.shape[::-1], strict=False)
            ):
                continue
            shaped = np.broadcast_to(shaped, right.shape)
            if c := factor(yours - right, shaped):
                is_one = math.isclose(abs(c), 1, rel_tol=1e-3)
                amount = other if is_one else f"{abs(c):.3g} x {other}"
                sign = "plus" if c > 0 else "minus"
                yield Finding(Kind.PLUS_ANOTHER, name=name, sign=sign, amount=amount)
            if close(yours * shaped, right):
                yield Finding(Kind.LACKS_A_FACTOR, name=name, other=other)
            if close(right * shaped, yours):
                yield Finding(Kind.TIMES_ANOTHER, name=name, other=other)


def _by_row(part: Part, yours: np.ndarray, right: np.ndarray) -> Iterator[Finding]:
    if right.ndim < 2 or right.shape[-1] < 3:
        return
    scale = (yours * right).sum(-1, keepdims=True) / (right * right + 1e-60).sum(-1, keepdims=True)
    if close(yours, scale * right):
        yield Finding(Kind.ROW_FACTOR, name=part.name, axis=_axis(part, right.ndim - 1))
    if close(yours - (yours - right).mean(-1, keepdims=True), right):
        yield Finding(Kind.ROW_OFFSET, name=part.name, axis=_axis(part, right.ndim - 1))


def _where(part: Part) -> Iterator[Finding]:
    is_off, name = part.is_off, part.name
    if (part.right[is_off] == 0).all() and part.right.size > 1:
        yield Finding(Kind.SHOULD_BE_ZERO, name=name)
    if (part.yours[is_off] == 0).all() and not is_off.all():
        yield Finding(Kind.SHOULD_NOT_BE_ZERO, name=name)
    for axis, n in enumerate(is_off.shape if part.axes else ()):
        wrong = np.flatnonzero(np.moveaxis(is_off, axis, 0).reshape(n, -1).any(1))
        if len(wrong) < n and min(len(wrong), n - len(wrong)) < 4:
            noun = AXES.get(part.axes[axis], "index")
            is_most = len(wrong) > n / 2
            places = list(map(str, np.setdiff1d(range(n), wrong) if is_most else wrong))
            verdict = "right" if is_most else "wrong"
            yield Finding(
                Kind.ONLY_AT, name=name, verdict=verdict, noun=noun, places=places, last=n - 1
            )


def relation(part: Part, known: Known, others: dict[str, np.ndarray]) -> list[Finding]:
    """The plainest thing that can be said of a wrong part. `others` are arrays that it may use."""
    if part.problem:
        return [Finding(Kind.NOT_COMPARABLE, problem=part.problem)]
    name, yours, right = part.name, part.yours.astype(float), part.right.astype(float)
    if yours.shape != right.shape:
        shapes = Finding(Kind.OTHER_SHAPE, name=name, yours=yours.shape, right=right.shape)
        return [shapes, *islice(_of_other_shape(yours, right), 1)]
    if not np.isfinite(yours).all():
        return [
            Finding(Kind.NOT_FINITE, name=name, value="NaN" if np.isnan(yours).any() else "inf")
        ]
    if not yours.any():
        return [Finding(Kind.ZEROS, name=name)]
    c = factor(yours, right)
    if (error := abs(yours - right).max() / (abs(right).max() or 1e-30)) < 1e-3:
        return [Finding(Kind.NEARLY, name=name, error=error)]
    is_telling = c and (_meaning(abs(c), known) or _meaning(1 / abs(c), known))
    if c and (right.size > 1 or is_telling or round(c, 4) in (-1, 0.5, 2)):
        return scaled(name, c, known)
    if right.size > 1 and np.ptp(yours - right) <= part.slack:
        return [Finding(Kind.OFFSET, name=name, offset=(yours - right).mean())]
    finders = chain(
        _rearranged(part, yours, right),
        _by_an_input(name, yours, right, others),
        _where(part),
        _by_row(part, yours, right),
    )
    return list(islice(finders, 1))
