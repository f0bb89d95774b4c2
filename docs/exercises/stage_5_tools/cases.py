"""The exercises of stage 5, and the inputs on which each is tried."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checker import probes
from checker.course import Case
from jax import Array

from jax_transformer import Config, Context, Variables, block, cross_entropy

from . import workings

STAGES = {
    5: (
        "JAX's own tools",
        {
            "per_example_gradients": "grads",
            "accumulated_gradient": "loss grads",
            "scanned_blocks": "result_btd",
            "lean_norm": "result_btd",
            "scanned_sample": "result",
        },
    )
}


def _loss(variables: Variables, X_bt: Array, Y_bt: Array) -> Array:
    """That of a tiny model."""
    probes.insist(
        X_bt.ndim == Y_bt.ndim == 2,
        f"loss_fn takes X and Y with the two axes (b, t), and is given the shapes {X_bt.shape} and "
        f"{Y_bt.shape}. Look at which axis vmap or scan takes away. A[None] is a batch of one.",
    )
    probes.insist(
        variables["wte.weight"].ndim == 2,
        "loss_fn is given a slice or a stack of the variables. It needs them as they are.",
    )
    probes.insist(
        X_bt.shape[1] > 1,
        f"loss_fn is given X of the shape {X_bt.shape}, so each token is a row of its own, and "
        "sees no other. The batch's axis goes first: A[None] is a batch of one.",
    )
    X_btd = jnp.asarray(variables["wte.weight"])[X_bt].cumsum(1)  # each sees those before it
    logits_btv = jnp.tanh(X_btd) @ variables["head.weight"]
    return (
        cross_entropy(logits_btv, Y_bt).sum()
        / (Y_bt >= 0).sum()
        * (1 + variables["last.gain"].sum())
    )


def _row_by_row(loss_fn: Any, variables: Variables, X_bt: Any, Y_bt: Any) -> Variables:
    gradient = jax.jit(jax.grad(loss_fn))
    each = [gradient(variables, X[None], Y[None]) for X, Y in zip(X_bt, Y_bt, strict=True)]
    return jax.tree.map(lambda *G: np.stack(G), *each)


def _whole(loss_fn: Any, variables: Variables, *batch: np.ndarray) -> tuple[Array, Variables]:
    return jax.jit(jax.value_and_grad(loss_fn))(variables, *map(np.concatenate, batch))


def _certain(ids_s: Array) -> Array:
    """Logits that leave no choice, and depend on every earlier id and on where it stands."""
    probes.insist(
        ids_s.ndim == 1, f"logits_fn takes one text, and is given the shape {ids_s.shape}."
    )
    probes.insist(
        ids_s.dtype.kind in "iu", f"logits_fn takes integers, and is given {ids_s.dtype}."
    )
    return 99 * jax.nn.one_hot(jnp.cumsum((ids_s + 1) * jnp.arange(2, len(ids_s) + 2)) % 23 + 1, 24)


def _always_the_same(ids_s: Array) -> Array:
    return jnp.tile(jnp.array([1.0, 0.0, 2.0, 1.5]), (len(ids_s), 1))


class Cases:
    def __init__(self, tiny: bool) -> None:
        self.B, self.T, self.D, self.V = (2, 2, 4, 3) if tiny else (3, 5, 14, 11)
        self.rng = np.random.default_rng(0)
        self.X_btd = self.normal(self.B, self.T, self.D)
        self.variables = {
            "wte.weight": self.normal(self.V, self.D),
            "head.weight": self.normal(self.D, self.V),
            "last.gain": abs(self.normal(1)),
        }
        self.X_nbt, self.Y_nbt = self.rng.integers(
            1, self.V, size=(2, 4, self.B, self.T), dtype="i4"
        )

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 1.2, shape).round(1).astype(np.float32)

    def per_example_gradients(self) -> Iterator[Case]:
        args = [_loss, self.variables, self.X_nbt[0], self.Y_nbt[0]]
        yield Case("", args, right=_row_by_row)
        gaps = [*args[:3], np.where(np.tri(self.B, self.T, -1), -1, self.Y_nbt[0])]
        look = "It is right where rows have as many targets. Each row's loss is its own mean."
        yield Case("where some targets are -1", gaps, probes.jitted, right=_row_by_row, look=look)
        yield Case("in how it works", args, workings.all_at_once)

    def accumulated_gradient(self) -> Iterator[Case]:
        def case(when: str, Y_nbt: np.ndarray, look: str, probe: Any = probes.jitted) -> Case:
            args = [_loss, self.variables, self.X_nbt, Y_nbt.copy()]
            return Case(when, args, probe, 1e-4, look, _whole, {"the number of parts": 4})

        Y_nbt = self.Y_nbt
        look = "Here all parts have as many targets, so look at how their results are added up."
        yield case("", Y_nbt, look, probes.plain)
        Y_nbt[0, 0, 1:], Y_nbt[1, :, 1:], Y_nbt[3, 0, 0] = -1, -1, -1
        look = "Equal parts are right, so look at the weight of a part: its share of all targets."
        yield case("for unequal counts of targets", Y_nbt, look)
        Y_nbt[0, 0] = -1
        yield case("for a row with no target", Y_nbt, "The other rows of its part still count.")
        Y_nbt[2] = 0
        yield case("for a target of 0", Y_nbt, "Only -1 means no target.")
        Y_nbt[1] = -1
        look = (
            "Such a part gives NaN, and 0 * NaN is NaN. Put jnp.where on its gradient too, "
            "outside jax.grad. It must add nothing to the count either."
        )
        yield case("for a part with no target", Y_nbt, look)
        Y_nbt[0] = -1
        look = "A later part with none is right, so look for a division by the count so far."
        yield case("where the first part has no target", Y_nbt, look)
        Y_nbt[1, -1, -1], Y_nbt[2, :, 0] = 1, -1
        look = "A -1 can stand anywhere in a row, and a single target makes a part count."
        yield case("for targets that come late", Y_nbt, look)
        yield Case(
            "in how it works", [_loss, self.variables, self.X_nbt, Y_nbt], workings.part_by_part
        )

    def _stack(self, layers: int) -> list[Any]:
        config = Config(n_embd=self.D, n_head=2, n_layer=layers)
        cx = Context(config, seed=0)
        jax.eval_shape(lambda X_btd: block(cx, X_btd), self.X_btd)
        stacked = {name: self.normal(layers, *W.shape) / 4 for name, W in cx.variables.items()}
        return [config, stacked, self.X_btd]

    def scanned_blocks(self) -> Iterator[Case]:
        look = (
            "Look at what each turn of the scan is given, at what it passes on, and at the result."
        )
        yield Case("", self._stack(4), tolerance=1e-4, look=look)
        yield Case("in how it works", self._stack(2), workings.layer_by_layer)
        yield Case("under jit and grad", self._stack(2), probes.differentiated, 1e-4)
        yield Case("with 13 layers", self._stack(13), probes.jitted, 1e-3)

    def lean_norm(self) -> Iterator[Case]:
        more = [self.normal(self.D), self.normal(self.D)]
        tiny = "Ordinary inputs are right. Only for tiny ones does the 1e-5 count: check its place."
        look = "Look at the formula in the function itself, which runs when no gradient is taken."
        yield Case("", [self.X_btd, *more], look=look)
        yield Case("for tiny inputs", [self.X_btd / 1000, *more], look=tiny)
        far = [self.X_btd + 300, *more]
        look = "Inputs near 0 are right. Subtract the mean before you square, or digits are lost."
        yield Case("for inputs far from 0", far, tolerance=5e-4, look=look)
        yield Case("under jax.grad", [self.X_btd, *more], workings.gradients)
        yield Case(
            "under jax.grad, for tiny inputs",
            [self.X_btd / 1000, *more],
            workings.gradients,
            look=tiny,
        )
        with_zero = [self.X_btd, more[0] * (np.arange(self.D) > 0), more[1]]
        zero = "Other gains are right, so look for a division by the gain."
        yield Case("under jax.grad, for a gain of 0", with_zero, workings.gradients, look=zero)
        yield Case("under jax.grad, far from 0", far, workings.gradients, 5e-4, look)
        yield Case("under jit and grad", [self.X_btd, *more], probes.differentiated, 1e-4)
        yield Case("in what it keeps", [self.X_btd, *more], workings.lean)

    def scanned_sample(self) -> Iterator[Case]:
        key, prompt_t = jax.random.key(0), np.array([4, 0, 7, 0], np.int32)
        look = (
            "Here the logits leave no choice, so look at which row of them is read, where the new "
            "id is written, and which ids are returned."
        )
        yield Case("", [_certain, prompt_t + 1, 6, key], workings.with_no_choice, look=look)
        zero = "Other texts are right. 0 is a token like any other, so count the positions."
        yield Case("for a prompt with the id 0", [_certain, prompt_t, 6, key], look=zero)
        yield Case("for one token after one", [_certain, prompt_t[:1], 1, key], look=look)
        look = "Small logits are right. Give them to `categorical` as they are, or exp overflows."
        for shift in 200, -400:
            far = [lambda ids_s, shift=shift: _certain(ids_s) + shift, prompt_t, 6, key]
            yield Case("for logits far from 0", far, look=look)
        yield Case("under jit", [_certain, prompt_t, 40, key], probes.jitted)
        yield Case("in how it works", [_certain, prompt_t, 3, key], workings.in_one_scan)
        yield Case("in its draws", [_always_the_same, prompt_t, 5, key], workings.at_random)
