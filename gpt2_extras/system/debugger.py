"""Keeping the debugger away from tracers, so that wherever it stops there are numbers."""

import bdb
import io
import pdb
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import Mock, patch

import jax
import numpy as np

import tpu_utils

from .. import Batch, Config, Lesson, TrainState
from .chips import hasty_compiler
from .console import say


@contextmanager
def unwatched() -> Iterator[None]:
    """Nothing in this block stops or prints, so it may as well be compiled.

    It patches the whole process, so only commands use it, and never a library call.
    pdb, ipdb and their kin all build on bdb. Other prompts, like code.interact, find no input.
    """
    tracer, skip = sys.gettrace(), Mock(return_value=False)
    with (
        patch.multiple(sys, breakpointhook=skip, stdin=io.StringIO(), stdout=io.StringIO()),
        patch.multiple(bdb.Bdb, set_trace=skip, break_here=skip),
        patch.multiple(pdb.Pdb, set_trace=skip),  # or Python 3.14 would reuse a mute Pdb
        jax.disable_jit(False),
    ):
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)


def wants_nans() -> bool:
    """Is JAX_DEBUG_NANS set? Only a plain call can lead from a NaN to its line."""
    return jax.config.values["jax_debug_nans"]


def _nan_checks() -> AbstractContextManager[Any]:
    """Set again for this thread: a global one lapses once JAX has briefly turned a check off."""
    return jax.debug_nans(wants_nans())


def few_rows(config: Config) -> int:
    """For a plain call, which is slow: up to 2,000 tokens, and whole pairs if there are several."""
    return max(1, 1000 // config.n_ctx * 2)


@contextmanager
def announced_tracers(lesson: Lesson) -> Iterator[None]:
    """After the next plain call, say that the numbers end there."""
    stack = ExitStack()

    def first_call(*args: Any) -> None:
        stack.close()  # or the lesson would take this stand-in for an edit, and compile all anew
        with hasty_compiler():
            lesson.plain_call(*args)
        say("compiling the trials and the step, where pdb sees tracers: for numbers, add --debug")

    with stack:
        stack.enter_context(patch.multiple(lesson, plain_call=first_call))
        yield


def _out_of_sight(lesson: Lesson, *names: str) -> dict[str, Any]:
    """Stand-ins for these functions, and for the trials, which have no numbers worth seeing."""
    trials = [name for name in vars(lesson) if name.startswith("try_")]
    return {name: unwatched()(getattr(lesson, name)) for name in (*names, *trials)}


@contextmanager
def plain_training(lesson: Lesson) -> Iterator[None]:
    """Make the lesson's own loop and step show numbers, whatever has been edited in them.

    `train_step` loses its jit. The gradient cannot show numbers, so it is compiled out of sight,
    after a plain call of `loss` on the same weights.
    """
    real = lesson.loss_and_gradients
    compiled = unwatched()(jax.jit(real, static_argnums=range(2, real.__code__.co_argcount)))

    def loss_and_gradients(state: TrainState, batch: Batch, config: Config, *rest: Any) -> Any:
        if isinstance(state.step, jax.core.Tracer):  # in a trial
            return real(state, batch, config, *rest)
        variables = tpu_utils.to_host(state.variables)
        rows = jax.tree.map(_rows, batch)
        lesson.plain_call(config, variables, rows, rows=few_rows(config))
        try:
            return compiled(state, batch, config, *rest)
        except FloatingPointError as error:
            in_compiled = error
        # The NaN is on the way back. One operation at a time, JAX can name the line behind it.
        cx = lesson.VariableContext(replace(config, remat=False), variables)
        for X_t, Y_t in zip(*rows, strict=True):
            unwatched()(lesson.gradient)(cx, X_t[None], Y_t[None])
        raise in_compiled

    stand_ins = _out_of_sight(lesson, "score", "empty_cache", "decode_step")
    stand_ins["train_step"] = lesson.train_step.__wrapped__
    stand_ins["loss_and_gradients"] = loss_and_gradients
    with _nan_checks(), patch.multiple(lesson, **stand_ins):
        yield


def _rows(X_bt: jax.Array) -> np.ndarray:
    """The rows of a batch that are on this host."""
    return np.concatenate([shard.data for shard in X_bt.addressable_shards])


@contextmanager
def plain_inference(lesson: Lesson) -> Iterator[None]:
    """With no grad in sight, turning jit off is nearly all that the debugger needs."""
    stand_ins = _out_of_sight(lesson, "empty_cache")
    with _nan_checks(), jax.disable_jit(), patch.multiple(lesson, **stand_ins):
        yield
