"""Can the lesson's faster paths follow its edits? Try each on made-up numbers, with and without."""

import ast
import os
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tpu_utils

from .. import Lesson
from ..system import chips, hosts
from ..system.console import alert, warn
from ..system.debugger import swapped, unwatched
from .answers_only import narrowed, with_positions
from .likeness import MISFITS, made_up

_AS_RELEASED = 0x7A2FAF45  # the `_checksum` of jax_transformer.py, which the tests show to pass


def _outline(node: Any) -> Any:
    """A syntax tree without its docstrings. Empty fields go too: newer Pythons add some."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_remark(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _outline(value)) for name, value in fields]


def _is_remark(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _checksum(source: bytes) -> int:
    """Of the code alone, so that comments, docstrings and line breaks do not count as edits."""
    with suppress(SyntaxError):  # the file may be in the middle of an edit
        source = ascii(_outline(ast.parse(source))).encode()
    return zlib.crc32(source)


def _blocks(lesson: Lesson, config: Any, W: Any, ids: np.ndarray, fast: bool) -> Any:
    cx = lesson.VariableContext(config, shortcuts=lesson.Shortcuts(blocked=fast))
    return jax.jit(lambda W: lesson.transformer(replace(cx, variables=W), ids[None]))(W)


def _cache(lesson: Lesson, config: Any, W: Any, ids: np.ndarray, fast: bool) -> Any:
    """The logits of the second new token, after short prompts and after a long one."""
    real, seen, found = lesson.decode_step, [], []

    def decode_step(*args: Any, **kwargs: Any) -> Any:
        seen.append(real(*args, **kwargs))
        return seen[-1]

    for prompt in ids[:2], ids[:5], ids[:-3]:
        with swapped(lesson, decode_step=decode_step):
            if fast:  # it can only choose the token 0
                list(lesson.generate(config, W, prompt, tokens=2, banned=range(1, config.n_vocab)))
        text = np.append(prompt, 0)
        found.append(seen[-1][0] if seen else _blocks(lesson, config, W, text, False)[0, -1])
    return found


def _parts(lesson: Lesson, config: Any, W: Any, ids: np.ndarray, fast: bool, cut: int = 0) -> Any:
    """The loss, magnified since an added term may be small. The first row lacks `cut` targets."""
    X_bt = np.stack([ids[:32], ids[:32] // 8])
    Y_bt = np.where(np.arange(X_bt.shape[1]) < np.c_[[cut, 0]], -1, X_bt[::-1])
    how = config, lesson.Recipe(accumulate=1 + fast), tpu_utils.make_mesh(jax.local_devices()[:1])
    step = jax.jit(lambda state: lesson.loss_and_gradients(state, (X_bt, Y_bt), *how)[0])
    value = step(lesson.init_state(W))
    return 50 * (value["loss"] if isinstance(value, dict) else value)


def _answers(lesson: Lesson, config: Any, W: Any, ids: np.ndarray, fast: bool) -> Any:
    """The losses and surprises of short answers. Other positions are dropped, or else made huge."""
    X_bt = np.stack([ids[:32], ids[:32] // 8])
    from_end_t = np.arange(X_bt.shape[1])[::-1]
    Y_bt = np.where([from_end_t < 2, from_end_t == 2], X_bt[::-1], -1)
    position_ba = with_positions((X_bt, Y_bt), 2)[2]

    def magnify(path: str, X: Any) -> Any:
        return X * np.where(Y_bt < 0, 1000, 1)[..., None] if path == "final" else X

    def measure(W: Any) -> Any:
        cx = lesson.VariableContext(config, W, watch=magnify)
        cx, Y_ba = narrowed(cx, Y_bt, position_ba) if fast else (cx, jnp.asarray(Y_bt))
        losses = jax.tree.leaves(lesson.loss(cx, X_bt, Y_ba))
        return jnp.hstack([*losses, lesson.surprises(cx, X_bt, Y_ba).sum(1)])

    return jax.jit(measure)(W)


_PARTS = "a batch cut into parts", "use one device and --accumulate 1, or give a `count`"
_SHORTCUTS: dict[str, tuple[Any, str, str]] = {  # the trial, its name and how to turn it off
    "blocks": (_blocks, "blocks of queries", "in blocked_attention, set `size = 10**6`"),
    "cache": (_cache, "the key/value cache", "in generate, begin with `cache = None`"),
    "parts": (_parts, *_PARTS),
    "uneven parts": (partial(_parts, cut=3), *_PARTS),
}


def _differs(lesson: Lesson, config: Any, trial: Any) -> bool | None:
    """None if the edited model cannot be tried, as it needs sizes of its own."""
    plain = None
    with suppress(*MISFITS):
        config = replace(config, n_layer=min(config.n_layer, 4), n_ctx=max(config.n_ctx, 8))
        config, W, ids = made_up(lesson, config)
        ids[3] = config.n_vocab - 1  # end-of-text, which an edit may treat apart
        plain = trial(lesson, config, W, ids[:-1], False)
        return not np.allclose(trial(lesson, config, W, ids[:-1], True), plain, 0, 1e-3, True)
    return None if plain is None else True  # only the shortcut has failed


def _fails(lesson: Lesson, config: Any, trial: Any, name: str) -> bool | None:
    """As `_differs`, but the released lesson is spared the trial, and a pass is remembered."""
    checksum = _checksum(lesson.source)
    key = zlib.crc32(f"{_AS_RELEASED} {checksum} {name} {config}".encode())
    passed = hosts.user_cache() / "jax_transformer" / f"passed-{key:08x}"
    is_as_written = lesson.source and not lesson.is_patched
    if is_as_written and (checksum == _AS_RELEASED or os.path.exists(passed)):
        return False
    with unwatched(), chips.hasty_compiler():
        differs = _differs(lesson, config, trial)
    jax.clear_caches()  # or jit would not trace again, and the lesson's own prints would never show
    if is_as_written and differs is False:
        with suppress(OSError):
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return differs


def check_shortcuts(lesson: Lesson, config: Any, *names: str) -> None:
    """Warn of each of these shortcuts that changes the lesson's numbers."""
    for name in names:
        trial, what, remedy = _SHORTCUTS[name]
        if _fails(lesson, config, trial, name):
            if name == "cache" and not hasattr(lesson, "Context"):  # before version 1.3
                remedy = f"make your edits in a copy of the new jax_transformer.py, and {remedy}"
            problem = f"{lesson.file.name} gives other numbers with {what} than without"
            alert(f"{problem}, so what runs is not what is written; to turn that off, {remedy}")


def can_skip_logits(lesson: Lesson, config: Any) -> bool:
    """Those of positions with no target. This shortcut is the extras' own, so we turn it off."""
    if "loss" not in signature(lesson.train).parameters:  # before 1.3, a batch was only X and Y
        return False
    is_safe = _fails(lesson, config, _answers, "answers") is False
    if not is_safe:
        warn(f"{lesson.file.name} may need logits where there is no target, so it gets them all")
    return all(hosts.from_all_hosts(is_safe))
