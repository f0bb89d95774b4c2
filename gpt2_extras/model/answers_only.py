"""Most positions of an example have no target, so their logits need not be computed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tpu_utils
from tpu_utils import UserError

from .. import Batch, Config, Lesson, Variables
from ..system.console import warn
from ..system.debugger import unwatched
from ..text.examples import Examples


def with_positions(batch: Batch, room: int) -> Batch:
    """Add `room` neighbouring positions for each row, which hold all of its targets."""
    X_bt, Y_bt = batch
    first_b = np.minimum((Y_bt >= 0).argmax(1), Y_bt.shape[1] - room)
    return X_bt, Y_bt, (first_b[:, None] + np.arange(room)).astype(np.int32)


def narrowed(cx: Any, Y_bt: Any, position_ba: Any) -> tuple[Any, jax.Array]:
    """A context that keeps only these positions from the mark "final" on, and their targets."""

    def keep(path: str, X: jax.Array) -> jax.Array:
        return jnp.take_along_axis(X, position_ba[..., None], axis=1) if path == "final" else X

    return replace(cx, watch=keep), jnp.take_along_axis(Y_bt, position_ba, axis=1)


def at_answers(loss: Callable[..., Any]) -> Callable[..., Any]:
    """`loss`, for batches that may have positions. A plain call shows pdb the whole rows."""

    def narrow_loss(cx: Any, X_bt: Any, Y_bt: Any, position_ba: Any = None) -> Any:
        if isinstance(position_ba, jax.core.Tracer):
            cx, Y_bt = narrowed(cx, Y_bt, position_ba)
        return loss(cx, X_bt, Y_bt)

    return narrow_loss


def answer_room(lesson: Lesson, config: Config, variables: Variables, examples: Examples) -> int:
    """How many positions of a row need logits, or 0 for all. An edit may need those that have no
    target, so the lesson's own test is run on the first examples."""
    room = examples.usual_room()
    usual = examples[examples.targets <= room]
    if not usual.gains_by(room, examples.width):
        return 0
    width = min(examples.width, max(usual[:2].width, 2 * room))  # with some that have no target
    batch = with_positions(usual.rows(np.arange(min(2, len(usual))), width), room)
    config = replace(config, dtype="float32", remat=False)

    def measure(is_narrowed: bool, variables: Variables, X_bt: Any, Y_bt: Any, at_ba: Any) -> Any:
        scale_bt1 = jnp.where(Y_bt < 0, 1000, 1)[..., None]  # so that a small use of them shows
        cx = lesson.VariableContext(
            config, variables, watch=lambda path, X: X * scale_bt1 if path == "final" else X
        )
        cx, Y_ba = narrowed(cx, Y_bt, at_ba) if is_narrowed else (cx, Y_bt)
        return lesson.loss(cx, X_bt, Y_ba), lesson.surprises(cx, X_bt, Y_ba).sum(1)

    ways = True, False
    fast, plain = (partial(jax.jit(partial(measure, way)), variables, *batch) for way in ways)
    try:
        with unwatched():
            why = lesson.disagreement(fast, plain)
    except UserError as lack:
        why = f"cannot be made ({lack})"
    if why := tpu_utils.on_any_host(why):
        warn(f"logits are computed where there is no target too, since a trial without them {why}")
    return 0 if why else room
