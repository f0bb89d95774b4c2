"""A model that can see its targets has a wonderful loss, and has learnt nothing."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from .. import Config, Lesson
from .likeness import MISFITS, ROUNDING, made_up, narrow


def sees_its_targets(lesson: Lesson, config: Config, X_bt: Any, Y_bt: Any) -> bool:
    """Is each target its own input, or does the surprise at one change with the later inputs?"""
    at = np.flatnonzero(Y_bt[0] >= 0)
    if at[8:].size and (X_bt == Y_bt)[0, at].all() and len(set(Y_bt[0, at])) > 2:
        return True

    def peeks(config: Config) -> bool:
        config, variables = made_up(lesson, config)
        surprises = jax.jit(lambda W, *rows: lesson.surprises(lesson.Context(config, W), *rows))
        usual_bt = np.asarray(surprises(variables, X_bt, Y_bt))

        def moves(last: Any, *rows: Any) -> bool:
            found_bt = np.asarray(surprises(variables, *rows))
            return bool(np.abs(found_bt - usual_bt)[0, : last + 1].max() > ROUNDING)

        def changed(ids_bt: Any, after: int) -> Any:
            is_later_bt = (np.arange(ids_bt.shape[1]) > after) & (ids_bt >= 0)
            return np.where(is_later_bt, (ids_bt + 1) % config.n_vocab, ids_bt)

        is_about_y = moves(at[-1], X_bt, changed(Y_bt, -1))  # or it has a task of its own
        some = at[[0, len(at) // 3, len(at) // 2]]
        return is_about_y and any(moves(t, changed(X_bt, t), Y_bt) for t in some)

    with suppress(*MISFITS):
        return peeks(narrow(config))
    return peeks(config)
