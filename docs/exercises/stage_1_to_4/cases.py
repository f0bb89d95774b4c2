"""The exercises of stages 1 to 4, and the inputs on which each is tried."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from checker import probes
from checker.course import Case
from jax import Array

import tpu_utils
from jax_transformer import Config, Context, Recipe, TrainState, Variables

from . import answers, workings

# Each stage's title and exercises, with the names of what they return.
STAGES = {
    1: (
        "the model",
        {
            "gelu": "result",
            "norm": "result_btd",
            "dense": "result_btd",
            "attention": "result_bhtk",
            "attn": "result_btd",
            "mlp": "result_btd",
            "block": "result_btd",
            "embed": "result_btd",
            "unembed": "logits_btv",
            "transformer": "logits_btv",
        },
    ),
    2: (
        "learning",
        {
            "cross_entropy": "surprise_bt",
            "rows": "X_bt Y_bt",
            "gradient": "loss grads",
            "adamw": "state metrics",
            "draw": "token",
        },
    ),
    3: (
        "the backward pass, by hand",
        {
            "dense_backward": "dX_bti dweight_io dbias_o",
            "gelu_backward": "dX",
            "norm_backward": "dX_btd dgain_d dbias_d",
            "attention_backward": "dQ_bhtk dK_bhsk dV_bhsk",
            "cross_entropy_backward": "dlogits_btv",
            "embedding_backward": "dtable_vd",
        },
    ),
    4: (
        "making it run",
        {
            "jitted_step": "state loss",
            "cached_attention": "A_bh1k cache_bhsk",
            "device_dropout": "result_bd",
            "parallel_gradient": "loss grads",
        },
    ),
}
# What is special about some cases. They come after an ordinary one, which was right.
_EPSILON = (
    "Ordinary inputs are right. Only for tiny ones does an epsilon count: check its size and place."
)
_LARGE = (
    "Ordinary inputs are right, so look for an exp that overflows or gives 0, or for a limit that "
    "clips."
)
_LOW = (
    "Ordinary inputs are right. Here all are far below 0: check what is subtracted, and what "
    "stands for -inf."
)
_NO_TARGET = (
    "It is right where every position has a target, so look at what it does with a Y of -1."
)
_ZERO = "It was right until a target had the id 0, or the highest id. Only -1 means no target."
_ONE = "Larger batches are right, so look for a squeeze, or a shape that is taken for granted."


class Sizes(NamedTuple):
    B: int
    T: int
    H: int
    K: int
    V: int
    n_ctx: int


DISTINCT = Sizes(B=3, T=5, H=4, K=7, V=11, n_ctx=9)  # so that no number can pass for another
TINY = Sizes(B=2, T=3, H=2, K=2, V=5, n_ctx=4)  # small enough to print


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
    return answers.cross_entropy(workings.one_table(variables, X_bt), Y_bt).mean()


def _squared_loss(variables: Variables, X_bt: Array, Y_bt: Array) -> Array:
    return _bigram_loss(variables, X_bt, Y_bt) ** 2


class Cases:
    """A method for each exercise. Its first case is a plain call, so that pdb sees numbers."""

    def __init__(self, tiny: bool) -> None:
        self.B, self.T, self.H, self.K, self.V, n_ctx = TINY if tiny else DISTINCT
        self.D = self.H * self.K
        self.config = Config(n_vocab=self.V, n_ctx=n_ctx, n_embd=self.D, n_head=self.H)
        self.rng = np.random.default_rng(0)
        self.X_btd = self.normal(self.B, self.T, self.D)
        self.QKV = list(self.normal(3, self.B, self.H, self.T, self.K))
        self.logits_btv = self.normal(self.B, self.T, self.V)
        self.X_bt, self.Y_bt = self.rng.integers(1, self.V, size=(2, self.B, self.T), dtype="i4")
        self.X_bt[:2, :3] = [[0, self.V - 1, 2], [2, 2, 2]]  # the first id, the last, and repeats
        self.with_zero_bt = self.Y_bt.copy()
        self.with_zero_bt[:2, 1] = 0, self.V - 1
        self.with_gaps_bt = self.with_zero_bt.copy()
        self.with_gaps_bt[0, [0, 2]] = -1

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 1.2, shape).round(1).astype(np.float32)

    def _layer(self, scope: str, X: np.ndarray, *more: Any) -> Iterator[Case]:
        """For a function that has variables."""
        everything = _variables(self.config)
        variables = {name: W for name, W in everything.items() if name.startswith(scope)}
        other = replace(self.config, n_layer=3, init_std=0.5)
        when = "in the variables that it makes"
        yield Case(when, [Context(other, {}, 0, scope), X, *more], workings.made)
        cx = Context(self.config, variables, path=scope)
        yield Case("", [cx, X, *more])
        yield Case("for a batch of one token", [cx, X[:1, :1], *more], workings.shapes, look=_ONE)
        if X.dtype == np.float32:
            yield Case("for tiny inputs", [cx, X / 1000, *more], look=_EPSILON)
            yield Case("for large inputs", [cx, X * 100, *more], tolerance=2e-4, look=_LARGE)
        if not scope:  # a second block would only double the time to compile
            cx = replace(cx, config=replace(self.config, n_layer=1))
        yield Case("under jit and grad", [cx, X, *more], probes.differentiated, 1e-4)

    def gelu(self) -> Iterator[Case]:
        yield Case("", [self.X_btd])
        yield Case("for tiny inputs", [self.X_btd / 1000])
        yield Case("for large inputs", [self.X_btd * 30], look=_LARGE)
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
        yield Case(
            "for scores in the hundreds", [cx, Q * 10, K * 10, V], tolerance=2e-4, look=_LARGE
        )
        yield Case(
            "for scores far below 0", [cx, abs(Q) + 10, -abs(K) - 10, V], tolerance=2e-4, look=_LOW
        )
        yield Case(
            "for scores of 0",
            [cx, Q * 0, K, V],
            look=(
                "Other scores are right. A score of 0 is a score like any other: hide by "
                "position, and not by value."
            ),
        )
        yield Case("for a batch of one token", [cx, *(A[:1, :, :1] for A in self.QKV)], look=_ONE)
        yield Case("under jit and grad", [cx, Q, K, V], probes.differentiated)

    def attn(self) -> Iterator[Case]:
        return self._layer("h.1.attn.", self.X_btd)

    def mlp(self) -> Iterator[Case]:
        return self._layer("h.1.mlp.", self.X_btd)

    def block(self) -> Iterator[Case]:
        return self._layer("h.1.", self.X_btd)

    def embed(self) -> Iterator[Case]:
        yield from self._layer("", self.X_bt.clip(1))
        cx = Context(self.config, _variables(self.config))
        yield Case("for the token 0", [cx, self.X_bt], look="It is a token like any other.")
        yield Case("for n_ctx tokens", [cx, np.resize(self.X_bt, (1, self.config.n_ctx))])

    def unembed(self) -> Iterator[Case]:
        first, *rest = self._layer("", self.X_btd)
        first.args[0].variables["wte.weight"] = _variables(self.config)["wte.weight"]
        yield from (first, *rest)

    def transformer(self) -> Iterator[Case]:
        yield from self._layer("", self.X_bt)
        config = replace(self.config, n_layer=12)
        deep = Context(config, _variables(config))
        yield Case(
            "with 12 blocks",
            [deep, self.X_bt],
            tolerance=1e-4,
            look="Two blocks are right, so look at how their number and their order are found.",
        )

    def _targets(self, *more: Any) -> Iterator[Case]:
        logits_btv = self.logits_btv
        yield Case("", [logits_btv, self.Y_bt, *more])
        one = [A[:1, :1] for A in (logits_btv, self.Y_bt, *more)]
        yield Case("for a batch of one token", one, workings.shapes, look=_ONE)
        yield Case("for a target of 0", [logits_btv, self.with_zero_bt, *more], look=_ZERO)
        yield Case(
            "when some targets are -1", [logits_btv, self.with_gaps_bt, *more], look=_NO_TARGET
        )
        yield Case(
            "for large logits",
            [logits_btv * 100, self.with_gaps_bt, *more],
            look=(
                "Ordinary logits are right. Here some probabilities round to 0, so look at "
                "each exp, at what is subtracted before it, and at any epsilon."
            ),
        )
        yield Case(
            "for logits far below 0",
            [logits_btv - 200, self.Y_bt, *more],
            tolerance=1e-4,
            look=_LOW,
        )

    def cross_entropy(self) -> Iterator[Case]:
        yield from self._targets()
        for scale in 1, 100:
            args = [self.logits_btv * scale, self.with_gaps_bt]
            yield Case("under jit and grad", args, probes.differentiated, 1e-4)

    def rows(self) -> Iterator[Case]:
        tokens = self.rng.permutation(4 * self.T).astype(np.int32) * 20
        last = len(tokens) - self.T - 1
        yield Case("", [tokens, np.array([4, 1]), self.T], workings.on_the_host)
        yield Case("for one row", [tokens, np.array([3]), self.T], workings.on_the_host, look=_ONE)
        yield Case(
            "at the text's ends",
            [tokens, np.array([0, last, 0]), self.T],
            workings.on_the_host,
            look=(
                "Rows from the middle are right. Here they begin at 0 and as late as they can, so "
                "look for a limit on the starts."
            ),
        )

    def gradient(self) -> Iterator[Case]:
        cx = Context(self.config, self._weights())
        plain = partial(workings.on_one_table, probes.plain)
        yield Case("", [cx, self.X_bt, self.Y_bt], plain)
        yield Case("for a target of 0", [cx, self.X_bt, self.with_zero_bt], plain, look=_ZERO)
        args = [cx, self.X_bt, self.with_gaps_bt]
        look = (
            "It is right where every position has a target, so look at what the sum is divided by."
        )
        yield Case("when some targets are -1", args, plain, look=look)
        table = {"wte.weight": 99 * np.eye(self.V, dtype="f"), "ln_f.weight": np.ones(self.V, "f")}
        sure = Context(self.config, cx.variables | table)
        yield Case(
            "where some surprises are 0",
            [sure, self.X_bt, self.X_bt // 2],
            plain,
            look="A surprise can be 0 at a real target, so count the targets by Y.",
        )
        yield Case("under jit", args, partial(workings.on_one_table, probes.jitted))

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
        backwards = dict(reversed(self._weights().items()))
        look = (
            "Dicts in one order are right. JAX gives gradients back sorted, so pair the entries "
            "by their names, and not with zip."
        )
        yield Case(
            "for dicts in another order", [state, backwards, replace(recipe, clip=100.0)], look=look
        )
        yield Case(
            "for a gradient above the clip",
            [state, self._weights(), recipe],
            look="A gradient below the clip is right, so look at the clipping.",
        )
        first = TrainState(np.int32(0), state.variables, self._weights(0), self._weights(0))
        yield Case(
            "for a tiny gradient",
            [first, self._weights(1e-7), recipe],
            look=(
                "Ordinary gradients are right. This is the first step, and only for a tiny "
                "gradient does epsilon count: check its size and place."
            ),
        )
        yield Case("for a gradient of 0", [first, self._weights(0), recipe])
        table = {"wpe.weight": self.normal(self.V, 1), "h.0.attn.c_attn.bias": self.normal(self.V)}
        table |= {"h.0.ln_1.weight": self.normal(self.V), "h.0.mlp.c_fc.weight": self.normal(2, 3)}
        others = TrainState(np.int32(700), table, table, jax.tree.map(abs, table))
        yield Case("for other variables, late in a run", [others, table, recipe])
        yield Case("under jit", [state, self._weights(), recipe], probes.jitted)

    def draw(self) -> Iterator[Case]:
        key = jax.random.key(0)
        logits_v = np.array([0.5, 1.5, -0.3, 2.0, 1.0, 0.0], np.float32)
        often = partial(Case, probe=workings.shares, tolerance=0.04)
        yield Case("at a temperature of 0", [key, logits_v, 0.0, 0])
        yield often("", [key, logits_v, 1.0, 0])
        look = "It is right at a temperature of 1, so look at how the temperature is applied."
        yield often("at a temperature of 0.5", [key, logits_v, 0.5, 0], look=look)
        look = (
            "It is right with no top_k, so look at which tokens are kept, and that their ids are "
            "returned."
        )
        yield often("with top_k=3", [key, logits_v, 2.0, 3], look=look)
        yield often("for logits far below 0", [key, np.roll(logits_v, 3) - 200, 1.0, 2])
        look = "It is right with top_k=3, so look at the conditions and the indices that use top_k."
        yield often("with top_k=1", [key, logits_v, 2.0, 1], look=look)
        yield often("with top_k=6, which is v", [key, logits_v, 2.0, 6], look=look)
        yield often("at a temperature of 0", [key, logits_v / 10**6, 0.0, 2])
        yield Case("under jit", [key, logits_v, 1.0, 1], probes.jitted)
        yield Case("under jit", [key, logits_v, 0.0, 0], probes.jitted)

    def dense_backward(self) -> Iterator[Case]:
        args = [self.X_btd, self.normal(self.D, self.V), self.logits_btv]
        yield Case("", args)
        yield from self._by_hand(args)

    def _by_hand(self, args: list[Any]) -> Iterator[Case]:
        corner = [A[(slice(1),) * A.ndim] if A.dtype.kind == "f" else 0 * A[:1, :1] for A in args]
        yield Case("where every axis has the length 1", corner, workings.shapes, look=_ONE)
        yield Case("under jit", args, probes.jitted)
        yield Case("", args, workings.by_hand)

    def gelu_backward(self) -> Iterator[Case]:
        dY = self.normal(*self.X_btd.shape)
        yield Case("", [self.X_btd, dY])
        yield Case("for large inputs", [self.X_btd * 30, dY], tolerance=1e-4, look=_LARGE)
        yield from self._by_hand([self.X_btd, dY])

    def norm_backward(self) -> Iterator[Case]:
        more = [self.normal(self.D), self.normal(*self.X_btd.shape)]
        yield Case("", [self.X_btd, *more])
        yield Case("for tiny inputs", [self.X_btd / 1000, *more], look=_EPSILON)
        yield from self._by_hand([self.X_btd, *more])

    def attention_backward(self) -> Iterator[Case]:
        Q, K, V = self.QKV
        dA = self.normal(*Q.shape)
        yield Case("", [Q, K, V, dA])
        yield Case(
            "for scores in the hundreds", [Q * 10, K * 10, V, dA], tolerance=1e-3, look=_LARGE
        )
        yield from self._by_hand([Q, K, V, dA])

    def cross_entropy_backward(self) -> Iterator[Case]:
        dsurprise_bt = self.normal(self.B, self.T) + 0.05
        yield from self._targets(dsurprise_bt)
        yield from self._by_hand([self.logits_btv, self.with_gaps_bt, dsurprise_bt])

    def embedding_backward(self) -> Iterator[Case]:
        args = [self.X_bt, self.normal(*self.X_btd.shape), self.X_btd, self.logits_btv]
        yield Case("", args, look="Token 2 is in X several times, within one row and across rows.")
        yield from self._by_hand(args)

    def jitted_step(self) -> Iterator[Case]:
        state, recipe = self._state()
        args = [state, self.X_bt, self.Y_bt, _bigram_loss, recipe]
        yield Case("", args, probes.with_jit_off)
        yield Case("when it is compiled", args)
        look = "The first was right, so look for something that is kept from the first call."
        other = [*args[:4], replace(recipe, lr=0.1)]
        yield Case("for a second recipe", other, look=look)
        yield Case("for a second loss_fn", [*args[:3], _squared_loss, recipe], look=look)
        yield Case("in how often it compiles", args, workings.compiled_once)

    def cached_attention(self) -> Iterator[Case]:
        new = list(self.normal(3, self.B, self.H, 1, self.K))
        cache = tuple(self.QKV[1:])
        for position in self.T - 2, 0, self.T - 1:
            yield Case(f"for a `position` of {position}", [*new, cache, np.int32(position)])
        one = [*(A[:1, :1] for A in new), tuple(A[:1, :1] for A in cache), np.int32(1)]
        yield Case("for one row and one head", one, workings.shapes, look=_ONE)
        large = [new[0] * 100, *new[1:], cache, np.int32(2)]
        yield Case("for scores in the hundreds", large, tolerance=2e-4, look=_LARGE)
        rubbish = tuple(np.where(np.arange(self.T)[:, None] > 0, 1e5 * A, A) for A in cache)
        yield Case(
            "for huge rubbish",
            [*new, rubbish, np.int32(1)],
            look=(
                "It is right for small rubbish, so the later slots are dimmed, and not wholly "
                "hidden. Put -inf in place of their scores."
            ),
        )
        yield Case("under jit", [*new, cache, np.int32(1)], probes.jitted)

    def device_dropout(self) -> Iterator[Case]:
        key, mesh = jax.random.key(0), tpu_utils.make_mesh()
        X_bd = abs(self.normal(16, 500)) + 1
        yield Case("", [key, X_bd, 0.2, mesh], workings.of_its_shape)
        yield Case("in its masks", [key, X_bd, 0.2, mesh], workings.masks)
        yield Case("at a rate of 0", [key, X_bd, 0.0, mesh], probes.jitted)
        fewer = tpu_utils.make_mesh(jax.devices()[:4])
        yield Case("on a mesh of 4 devices", [key, X_bd, 0.6, fewer], workings.masks)

    def parallel_gradient(self) -> Iterator[Case]:
        X_bt, Y_bt = self.rng.integers(self.V, size=(2, 16, self.T - 2), dtype=np.int32)
        args = [self._weights(), X_bt, Y_bt, _bigram_loss, tpu_utils.make_mesh()]
        yield Case("", args)
        yield Case("in how it shares the work", args, workings.rows_of_a_device)
        yield Case("under jit", args, probes.jitted)
        args = [*args[:-1], tpu_utils.make_mesh(jax.devices()[:4])]
        look = "It is right on 8 devices, so look at how it counts them: only the mesh knows."
        yield Case("on a mesh of 4 devices", args, probes.jitted, look=look)
