"""Is a program mended? It is run beside a healthy one, and only what both do is compared.

Every program gets the same tests, and no sentence says where a fault lies.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from checker import programs

from .program import healthy_source

_STEPS = 40
_FETCHES = """__array__ __bool__ __float__ __format__ __index__ __int__ __str__
    item tolist block_until_ready"""
_WRONG = "It does not yet compute what a healthy program does."


class _Run:
    """A short run of the learner's program, with a record of what it did."""

    def __init__(self, mine: ModuleType, healthy: ModuleType) -> None:
        """It has the healthy settings, since others could hide a fault."""
        self.config = replace(mine.Config(**vars(healthy.CONFIG)), dropout=0.0)
        self.recipe = replace(mine.Recipe(**vars(healthy.RECIPE)), steps=_STEPS, lr=0.003)
        self.steps: list[tuple] = []  # the state and the batch of each
        self.results: list[Any] = []
        self.waits: set[int] = set()  # the steps after which it waited for the device

        def update(state: Any, batch: Any, *rest: Any, real: Callable = mine.update) -> Any:
            self.steps.append((state, batch))
            self.results.append(real(state, batch, *rest))
            return self.results[-1]

        with patch.object(mine, "update", update), self._counting_waits():
            _, self.log = mine.run(self.config, self.recipe)
        self.held_out = mine.held_out_rows(self.config)

    @contextmanager
    def _counting_waits(self) -> Iterator[None]:
        def counted(real: Callable) -> Callable:
            def fetch(A: Any, *args: Any, **kwargs: Any) -> Any:
                older = set(map(id, jax.tree.leaves(self.results[:-1])))
                if not set(map(id, jax.tree.leaves(A))) <= older:  # those leave the device its work
                    self.waits.add(len(self.steps))
                return real(A, *args, **kwargs)

            return fetch

        homes = [(type(jnp.zeros(())), name) for name in _FETCHES.split()]
        with ExitStack() as stack:
            for home, name in [*homes, (jax, "block_until_ready")]:
                stack.enter_context(patch.object(home, name, counted(getattr(home, name))))
            yield


def _healthy() -> ModuleType:
    module = sys.modules["_healthy"] = ModuleType("_healthy")
    exec(healthy_source(), vars(module))
    return module


def _are_fair(batch: tuple, text: bytes) -> bool:
    """Are they rows from all over this text, each with its next bytes as targets?"""
    X_bt, Y_bt = (A.astype("u1") for A in batch)
    places = {text.find(bytes([*X_t, Y_t[-1]])) for X_t, Y_t in zip(X_bt, Y_bt, strict=True)}
    is_spread = len(places) > 0.9 * len(X_bt) and max(places) - min(places) > len(text) / 2
    return is_spread and -1 not in places and (X_bt[:, 1:] == Y_bt[:, :-1]).all()


def _takes_short_rows(mine: ModuleType, healthy: ModuleType, run: _Run) -> bool:
    state, (X_bt, _) = run.steps[0]

    def logits(program: ModuleType) -> Any:
        config = program.Config(**vars(run.config))
        forward = jax.jit(lambda W, X_bt: program.transformer(program.Context(config, W), X_bt))
        return forward(state.variables, np.asarray(X_bt)[:2, :9])

    return np.allclose(logits(mine), logits(healthy), atol=1e-3)


def _learns_alike(run: _Run, healthy: ModuleType) -> bool:
    """Any fair first weights and batches will do. On those, a healthy run must log the same."""
    config = healthy.Config(**vars(run.config))
    cx = healthy.Context(config, seed=0)
    jax.eval_shape(lambda X_bt: healthy.transformer(cx, X_bt), np.zeros((1, 1), int))
    first = jax.device_get(run.steps[0][0].variables)
    if jax.tree.map(np.shape, first) != jax.tree.map(np.shape, cx.variables):
        return False
    for path, W in cx.variables.items():
        if not np.allclose([first[path].mean(), first[path].std()], [W.mean(), W.std()], 0.1, 0.01):
            return False

    batches = [jax.device_get(batch) for _, batch in run.steps]
    trained = tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))
    if not (len(batches) == _STEPS and _are_fair(trained, healthy.TEXT[: healthy.SPLIT])):
        return False
    if not _are_fair(jax.device_get(run.held_out), healthy.TEXT[healthy.SPLIT :]):
        return False

    replayed, state = iter([batches[0], *batches]), healthy.init_state(first)
    stand_ins: Any = dict(simplest_rows=lambda *_: next(replayed), init_state=lambda _: state)
    with patch.multiple(healthy, held_out_rows=lambda _: run.held_out, **stand_ins):
        _, log = healthy.run(config, healthy.Recipe(**vars(run.recipe)))
    found, expected = ([[*entry.values()] for entry in entries] for entries in (run.log, log))
    return np.shape(found) == np.shape(expected) and np.allclose(found, expected, rtol=3e-3)


def _drops_out_rightly(mine: ModuleType) -> bool:
    def total(X: jax.Array) -> tuple:
        key_b = jax.random.split(jax.random.key(0), 2)
        dropped = mine.dropout(mine.Context(mine.Config(dropout=0.25), key_b=key_b), X)
        return dropped.sum(), dropped

    slope, dropped = jax.grad(total, has_aux=True)(jnp.ones((2, 4000)))
    is_scaled = np.allclose(dropped[dropped != 0], 4 / 3) and np.allclose(slope, dropped)
    return is_scaled and abs((dropped == 0).mean() - 0.25) < 0.03


def _samples(program: ModuleType, run: _Run, gain: float) -> bytes:
    """With a gain of 0 every byte is as likely, and with a large one the likeliest is sure."""
    variables = {
        path: np.random.default_rng(list(path.encode())).normal(0, 0.5, W.shape).astype("f")
        for path, W in run.steps[0][0].variables.items()
    }
    variables |= {path: gain * variables[path] for path in ("ln_f.weight", "ln_f.bias")}
    return program.sample(program.Config(**vars(run.config)), jax.device_put(variables), 0)


@contextmanager
def _compiled() -> Iterator[list[str]]:
    """Afterwards, the text of each program with a whole model in it that was compiled."""
    texts: list[str] = []
    with TemporaryDirectory() as folder:
        jax.config.update("jax_dump_ir_to", folder)
        try:
            yield texts
        finally:
            jax.config.update("jax_dump_ir_to", "")
        every = (path.read_text() for path in Path(folder).glob("*compile.mlir"))
        texts += [text for text in every if "dot_general" in text and "exponential" in text]


def _wide_products(mine: ModuleType, run: _Run) -> int:
    """How many of them take float32, when the model is to be in bfloat16."""
    config, (state, batch) = replace(run.config, dtype="bfloat16"), run.steps[0]
    traced = jax.make_jaxpr(lambda W: mine.loss(mine.Context(config, W), *batch))(state.variables)
    products = programs.equations(traced.jaxpr, "dot_general")
    return sum(any(v.aval.dtype != jnp.bfloat16 for v in product.invars) for product in products)


def complaint(mine: ModuleType) -> str:
    """Empty if it is mended."""
    healthy, built_in = _healthy(), []

    def transformer(cx: Any, X_bt: Any, real: Callable = mine.transformer) -> Any:
        logits_btv = real(cx, X_bt)
        has_numbers = not isinstance(cx.variables["wte.weight"], jax.core.Tracer)
        built_in.append(has_numbers and isinstance(logits_btv, jax.core.Tracer))
        return logits_btv

    with redirect_stdout(io.StringIO()), patch.object(mine, "transformer", transformer):
        with _compiled() as texts:
            run = _Run(mine, healthy)
            by_chance, surest = _samples(mine, run, 0.0), _samples(mine, run, 1e5)
        if not (run.steps and _drops_out_rightly(mine) and _learns_alike(run, healthy)):
            return _WRONG
        if not _takes_short_rows(mine, healthy, run):
            return _WRONG
        if len(set(by_chance)) < 50 or surest != _samples(healthy, run, 1e5):
            return _WRONG
    slow = "Its numbers are right, but"
    if len(texts) < 4:
        return f"{slow} some of it is no longer compiled. Keep each jit."
    if len(texts) > 9:
        return f"{slow} it compiled the model {len(texts)} times, and a healthy one does 4 times."
    if len(run.waits) > _STEPS / 2:
        return f"{slow} it waited for the device in {len(run.waits - {0})} of {_STEPS} steps."
    if any(built_in):
        return f"{slow} a program that it compiled has the weights built in."
    if count := _wide_products(mine, run):
        return f"{slow} in bfloat16, {count} of its products would be in float32."
    return ""
