"""Compiling the lesson's programs from shapes alone, before they are called."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jax.stages import Lowered

from .. import Lesson
from ..system.chips import hasty_compiler
from ..system.debugger import swapped, unwatched

if TYPE_CHECKING:
    from jax_transformer import Config, Recipe


def _stand_in(A: Any, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(A.shape, A.dtype, sharding=sharding)


@dataclass(frozen=True)
class Programs:
    """The lesson's jitted functions, traced for the arguments that a run will give them."""

    lesson: Lesson
    config: Config
    recipe: Recipe
    mesh: Mesh
    shapes: dict[str, tuple[int, ...]]  # of the variables

    def variables(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {path: jax.ShapeDtypeStruct(s, np.float32) for path, s in self.shapes.items()}

    def _state(self) -> Any:
        state = jax.eval_shape(self.lesson.init_state, self.variables())
        layout = self.lesson.state_layout(state, self.recipe, self.mesh)
        return jax.tree.map(_stand_in, state, layout)

    def _batch(self, rows: int) -> Any:
        dealt_out = NamedSharding(self.mesh, PartitionSpec("data"))
        X_bt = jax.ShapeDtypeStruct((rows, self.config.n_ctx), np.int32, sharding=dealt_out)
        return X_bt, X_bt

    def step(self) -> Lowered:
        arguments = self._state(), self._batch(self.recipe.batch_size)
        return self.lesson.train_step.lower(*arguments, self.config, self.recipe, self.mesh)

    def score(self) -> Lowered:
        batch = self._batch(self.lesson.rows_to_score(self.config, self.mesh))
        return self.lesson.score.lower(self._state().variables, *batch, self.config)

    def decoding(self, length: int, device: Sharding | None = None) -> Lowered:
        """For feeding `length` tokens, when the cache has room for a whole context."""
        cache = self.lesson.empty_cache.eval_shape(self.config, self.config.n_ctx)
        X_bt = np.zeros((1, self.lesson.padded_length(length, self.config)), np.int32)
        arguments = jax.tree.map(lambda A: _stand_in(A, device), (self.variables(), cache, X_bt))
        return self.lesson.decode_step.lower(*arguments, 0, length, self.config)

    def of_a_run(self) -> Iterator[Lowered]:
        """In the order in which they are needed. A final sample outgrows a short context."""
        yield self.step()
        yield self.score()
        if self.config.n_ctx <= 256:
            yield self.decoding(1)
        if self.config.n_ctx <= 200:
            yield self.decoding(self.config.n_ctx // 2)


def is_debugger_near() -> bool:
    return sys.gettrace() is not None or "pdb" in sys.modules


@contextmanager
def compiling(programs: Programs) -> Iterator[None]:
    """Compile on the other cores while the block makes its first, plain call.

    JAX keeps what it has compiled, so the block's own calls find these programs, or wait for them.
    They would also skip Python. So for a model that stops or prints there, nothing is done ahead.
    """
    threads, kept = ThreadPoolExecutor(1), []
    with unwatched() as said, suppress(Exception):  # a mistake shows better in the plain call
        for program in programs.of_a_run():
            if said.tell():
                break
            kept.append(program)
            threads.submit(program.compile)
    if said.tell():
        jax.clear_caches()
    try:
        with swapped(programs.lesson, plain_call=hasty_compiler()(programs.lesson.plain_call)):
            yield
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
