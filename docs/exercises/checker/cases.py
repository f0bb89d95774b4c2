"""The exercises, and the inputs on which each is tried."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import answers
import jax
import numpy as np
from jax import Array

import tpu_utils
from jax_transformer import Config, Context, Recipe, TrainState, Variables

from . import probes

# Each exercise, with the names of what it returns.
STAGES = {
    "Stage 1: the model": {
        "gelu": "result",
        "norm": "result",
        "dense": "result",
        "attention": "result",
        "attn": "result",
        "mlp": "result",
        "block": "result",
        "embed": "result",
        "unembed": "logits",
        "transformer": "logits",
    },
    "Stage 2: learning": {
        "cross_entropy": "surprise",
        "rows": "X_bt Y_bt",
        "gradient": "loss grads",
        "adamw": "state metrics",
        "draw": "token",
    },
    "Stage 3: the backward pass, by hand": {
        "dense_backward": "dX dweight dbias",
        "gelu_backward": "dX",
        "norm_backward": "dX dgain dbias",
        "attention_backward": "dQ dK dV",
        "cross_entropy_backward": "dlogits",
        "embedding_backward": "dtable",
    },
    "Stage 4: making it run": {
        "jitted_step": "state loss",
        "cached_attention": "A cache",
        "device_dropout": "result",
        "parallel_gradient": "loss grads",
    },
}
RETURNS = {name: names.split() for stage in STAGES.values() for name, names in stage.items()}


class Sizes(NamedTuple):
    B: int
    T: int
    H: int
    K: int
    V: int
    n_ctx: int


DISTINCT = Sizes(B=2, T=5, H=3, K=6, V=11, n_ctx=7)  # so that no axis can pass for another
TINY = Sizes(B=2, T=3, H=2, K=2, V=5, n_ctx=4)  # small enough to print


@dataclass(frozen=True)
class Case:
    when: str  # ends the sentence "gelu is wrong ..."
    args: list[Any]
    probe: Callable[..., Any] = probes.plain  # calls the function, and says what came of it
    tolerance: float = 2e-5  # as a share of the largest entry


@cache
def _variables(config: Config) -> Variables:
    """Gains and biases are random too, or a mistake in using them would not show."""
    cx = Context(config, seed=0)
    jax.eval_shape(partial(answers.transformer, cx), np.zeros((1, 1), np.int32))
    rng = np.random.default_rng(1)
    return {
        name: np.float32(rng.normal(name.endswith("weight") and W.ndim == 1, 0.3, W.shape).round(1))
        for name, W in cx.variables.items()
    }


def _bigram_loss(variables: Variables, X_bt: Array, Y_bt: Array) -> Array:
    return answers.cross_entropy(probes.one_table(variables, X_bt), Y_bt).mean()


class Cases:
    """A method for each exercise. Its first case is a plain call, so that pdb sees numbers."""

    def __init__(self, sizes: Sizes) -> None:
        self.B, self.T, self.H, self.K, self.V, n_ctx = sizes
        self.D = self.H * self.K
        self.config = Config(n_vocab=self.V, n_ctx=n_ctx, n_embd=self.D, n_head=self.H)
        self.rng = np.random.default_rng(0)
        self.X_btd = self.normal(self.B, self.T, self.D)
        self.QKV = list(self.normal(3, self.B, self.H, self.T, self.K))
        self.logits_btv = self.normal(self.B, self.T, self.V)
        self.X_bt, self.Y_bt = self.rng.integers(1, self.V, size=(2, self.B, self.T), dtype="i4")
        self.X_bt[:, :2] = [[0, self.V - 1], [2, 2]]  # the first id, the last, and a repeat
        self.with_zero_bt = self.Y_bt.copy()
        self.with_zero_bt[:, 1] = 0, self.V - 1
        self.with_gaps_bt = self.with_zero_bt.copy()
        self.with_gaps_bt[0, [0, 2]] = -1

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 1.2, shape).round(1).astype(np.float32)

    def _layer(self, scope: str, X: np.ndarray, *more: Any) -> Iterator[Case]:
        """For a function that has variables."""
        everything = _variables(self.config)
        variables = {name: W for name, W in everything.items() if name.startswith(scope)}
        other = replace(self.config, n_layer=3, init_std=0.5)
        when = "in the variables that it makes (here init_std is 0.5, and n_layer is 3)"
        yield Case(when, [Context(other, {}, 0, scope), X, *more], probes.made)
        cx = Context(self.config, variables, path=scope)
        yield Case("", [cx, X, *more])
        if scope.endswith(("attn.", "mlp.", "ln_f.")):
            yield Case("for a batch of one token", [cx, X[:1, :1], *more])
        if X.dtype == np.float32:
            yield Case("for tiny inputs", [cx, X / 1000, *more])
            yield Case("for large inputs", [cx, X * 100, *more], tolerance=2e-4)
        if not scope:  # a second block would only double the time to compile
            cx = replace(cx, config=replace(self.config, n_layer=1))
        yield Case("under jit and grad", [cx, X, *more], probes.differentiated, 1e-4)

    def gelu(self) -> Iterator[Case]:
        yield Case("", [self.X_btd])
        yield Case("for tiny inputs", [self.X_btd / 1000])
        yield Case("for large inputs", [self.X_btd * 30])
        yield Case("for inputs with one axis", [self.X_btd[0, 0]])
        yield Case("under jit and grad", [self.X_btd], probes.differentiated)
        yield Case("under grad, for large inputs", [self.X_btd * 30], probes.differentiated, 1e-4)

    def norm(self) -> Iterator[Case]:
        yield from self._layer("ln_f.", self.X_btd)
        *_, last = self._layer("ln_f.", np.zeros_like(self.X_btd))
        yield replace(last, when="under grad, where a position's numbers are all equal")

    def dense(self) -> Iterator[Case]:
        yield from self._layer("h.0.attn.c_attn.", self.X_btd, 3 * self.D)
        for case in list(self._layer("h.0.attn.c_proj.", self.X_btd, self.D, True))[:2]:
            yield replace(case, when=f"{case.when} with residual=True".strip())

    def attention(self) -> Iterator[Case]:
        cx = Context(self.config)
        Q, K, V = self.QKV
        yield Case("", [cx, Q, K, V])
        yield Case("for scores in the hundreds", [cx, Q * 10, K * 10, V], tolerance=2e-4)
        yield Case("for scores far below 0", [cx, abs(Q) + 10, -abs(K) - 10, V], tolerance=2e-4)
        yield Case("for scores of 0", [cx, Q * 0, K, V])
        yield Case("for a batch of one token", [cx, *(A[:1, :, :1] for A in self.QKV)])
        yield Case("under jit and grad", [cx, Q, K, V], probes.differentiated)

    def attn(self) -> Iterator[Case]:
        return self._layer("h.1.attn.", self.X_btd)

    def mlp(self) -> Iterator[Case]:
        return self._layer("h.1.mlp.", self.X_btd)

    def block(self) -> Iterator[Case]:
        return self._layer("h.1.", self.X_btd)

    def embed(self) -> Iterator[Case]:
        yield from self._layer("", self.X_bt)
        cx = Context(self.config, _variables(self.config))
        yield Case("for n_ctx tokens", [cx, np.resize(self.X_bt, (1, self.config.n_ctx))])

    def unembed(self) -> Iterator[Case]:
        first, *rest = self._layer("", self.X_btd)
        first.args[0].variables["wte.weight"] = _variables(self.config)["wte.weight"]
        yield from (first, *rest)

    def transformer(self) -> Iterator[Case]:
        yield from self._layer("", self.X_bt)
        deep = Context(replace(self.config, n_layer=12, init_std=0.2), seed=0)
        yield Case("with 12 blocks", [deep, self.X_bt], tolerance=1e-4)

    def _targets(self, *more: Any) -> Iterator[Case]:
        logits_btv = self.logits_btv
        yield Case("", [logits_btv, self.Y_bt, *more])
        yield Case("for a target of 0", [logits_btv, self.with_zero_bt, *more])
        yield Case("where there is no target", [logits_btv, self.with_gaps_bt, *more])
        yield Case("for large logits", [logits_btv * 100, self.with_gaps_bt, *more])
        yield Case("for logits far below 0", [logits_btv - 200, self.Y_bt, *more], tolerance=1e-4)

    def cross_entropy(self) -> Iterator[Case]:
        yield from self._targets()
        for scale in 1, 100:
            args = [self.logits_btv * scale, self.with_gaps_bt]
            yield Case("under jit and grad", args, probes.differentiated, 1e-4)

    def rows(self) -> Iterator[Case]:
        tokens = self.rng.permutation(4 * self.T).astype(np.int32) * 20
        last = len(tokens) - self.T - 1
        yield Case("", [tokens, np.array([4, 1]), self.T], probes.on_the_host)
        yield Case(
            "at the text's ends", [tokens, np.array([0, last, 0]), self.T], probes.on_the_host
        )

    def gradient(self) -> Iterator[Case]:
        cx = Context(self.config, self._weights())
        plain = partial(probes.on_one_table, probes.plain)
        yield Case("", [cx, self.X_bt, self.Y_bt], plain)
        yield Case("for a target of 0", [cx, self.X_bt, self.with_zero_bt], plain)
        args = [cx, self.X_bt, self.with_gaps_bt]
        yield Case("where there is no target", args, plain)
        table = {"wte.weight": 99 * np.eye(self.V, dtype="f"), "ln_f.weight": np.ones(self.V, "f")}
        sure = Context(self.config, cx.variables | table)
        yield Case("where some surprises are 0", [sure, self.X_bt, self.X_bt // 2], plain)
        yield Case("under jit", args, partial(probes.on_one_table, probes.jitted))

    def _weights(self, scale: float = 1) -> Variables:
        shapes = {"wte.weight": (self.V, self.V), "ln_f.weight": (self.V,), "ln_f.bias": (self.V,)}
        return {name: scale * self.normal(*shape) for name, shape in shapes.items()}

    def _state(self) -> tuple[TrainState, Recipe]:
        square = jax.tree.map(lambda A: abs(A) + 0.125, self._weights())
        state = TrainState(np.int32(2), self._weights(), self._weights(), square)
        return state, Recipe(lr=0.5, warmup=5, beta1=0.8, beta2=0.95, weight_decay=0.3, clip=2.0)

    def adamw(self) -> Iterator[Case]:
        state, recipe = self._state()
        yield Case("", [state, self._weights(), replace(recipe, clip=100.0)])
        yield Case("for a gradient above the clip", [state, self._weights(), recipe])
        first = TrainState(np.int32(0), state.variables, self._weights(0), self._weights(0))
        yield Case("for a tiny gradient", [first, self._weights(1e-7), recipe])
        yield Case("for a gradient of 0", [first, self._weights(0), recipe])
        yield Case("under jit", [state, self._weights(), recipe], probes.jitted)

    def draw(self) -> Iterator[Case]:
        key = jax.random.key(0)
        logits_v = np.array([0.5, 1.5, -0.3, 2.0, 1.0, 0.0], np.float32)
        often = partial(Case, probe=probes.shares, tolerance=0.04)
        yield Case("at a temperature of 0", [key, logits_v, 0.0, 0])
        yield often("", [key, logits_v, 1.0, 0])
        yield often("at a temperature of 0.5", [key, logits_v, 0.5, 0])
        yield often("with top_k=3", [key, logits_v, 2.0, 3])
        yield often("for logits far below 0", [key, np.roll(logits_v, 3) - 200, 1.0, 2])
        yield often("with top_k=1", [key, logits_v, 2.0, 1])
        yield often("with top_k=6", [key, logits_v, 2.0, 6])
        yield often("at a temperature of 0", [key, logits_v / 10**6, 0.0, 2])
        yield Case("under jit", [key, logits_v, 1.0, 1], probes.jitted)
        yield Case("under jit", [key, logits_v, 0.0, 0], probes.jitted)

    def dense_backward(self) -> Iterator[Case]:
        args = [self.X_btd, self.normal(self.D, self.V), self.logits_btv]
        yield Case("", args)
        yield Case("under jit", args, probes.jitted)

    def gelu_backward(self) -> Iterator[Case]:
        dY = self.normal(*self.X_btd.shape)
        yield Case("", [self.X_btd, dY])
        yield Case("for large inputs", [self.X_btd * 30, dY], tolerance=1e-4)
        yield Case("under jit", [self.X_btd, dY], probes.jitted)

    def norm_backward(self) -> Iterator[Case]:
        more = [self.normal(self.D), self.normal(*self.X_btd.shape)]
        yield Case("", [self.X_btd, *more])
        yield Case("for tiny inputs", [self.X_btd / 1000, *more])
        yield Case("under jit", [self.X_btd, *more], probes.jitted)

    def attention_backward(self) -> Iterator[Case]:
        Q, K, V = self.QKV
        dA = self.normal(*Q.shape)
        yield Case("", [Q, K, V, dA])
        yield Case("for scores in the hundreds", [Q * 10, K * 10, V, dA], tolerance=1e-3)
        yield Case("under jit", [Q, K, V, dA], probes.jitted)

    def cross_entropy_backward(self) -> Iterator[Case]:
        dsurprise_bt = self.normal(self.B, self.T) + 0.05
        yield from self._targets(dsurprise_bt)
        yield Case("under jit", [self.logits_btv, self.with_gaps_bt, dsurprise_bt], probes.jitted)

    def embedding_backward(self) -> Iterator[Case]:
        args = [self.X_bt, self.normal(*self.X_btd.shape), self.X_btd, self.logits_btv]
        yield Case("", args)
        yield Case("under jit", args, probes.jitted)

    def jitted_step(self) -> Iterator[Case]:
        state, recipe = self._state()
        args = [state, self.X_bt, self.Y_bt, _bigram_loss, recipe]
        yield Case("", args, probes.with_jit_off)
        yield Case("when it is compiled", args)
        yield Case("in how often it compiles", args, probes.compilations)

    def cached_attention(self) -> Iterator[Case]:
        new = list(self.normal(3, self.B, self.H, 1, self.K))
        cache = tuple(self.QKV[1:])
        for position in 1, 0, self.T - 1:
            yield Case(f"at position {position}", [*new, cache, np.int32(position)])
        large = [new[0] * 100, *new[1:], cache, np.int32(2)]
        yield Case("for scores in the hundreds", large, tolerance=2e-4)
        rubbish = tuple(np.where(np.arange(self.T)[:, None] > 0, 1e5 * A, A) for A in cache)
        yield Case("for huge rubbish", [*new, rubbish, np.int32(1)])
        yield Case("under jit", [*new, cache, np.int32(1)], probes.jitted)

    def device_dropout(self) -> Iterator[Case]:
        key, mesh = jax.random.key(0), tpu_utils.make_mesh()
        X_bd = abs(self.normal(16, 500)) + 1
        yield Case("at a rate of 0", [key, X_bd, 0.0, mesh])
        yield Case("in its masks", [key, X_bd, 0.2, mesh], probes.masks)

    def parallel_gradient(self) -> Iterator[Case]:
        X_bt, Y_bt = self.rng.integers(self.V, size=(2, 16, self.T - 2), dtype=np.int32)
        args = [self._weights(), X_bt, Y_bt, _bigram_loss, tpu_utils.make_mesh()]
        yield Case("", args)
        yield Case("in how it shares the work", args, probes.rows_of_a_device)
        args = [*args[:-1], tpu_utils.make_mesh(jax.devices()[:4])]
        yield Case("under jit, on a mesh of 4 devices", args, probes.jitted)


@cache
def cases(name: str, sizes: Sizes = DISTINCT) -> list[Case]:
    return list(getattr(Cases(sizes), name)())
