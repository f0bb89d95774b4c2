"""Most positions of an example have no target, so their logits need not be computed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import Batch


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
