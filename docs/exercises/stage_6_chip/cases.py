"""The exercises of stage 6, and the inputs on which each is tried."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checker import probes
from checker.course import Case
from jax import Array
from jax.sharding import Mesh

import jax_transformer as jt
from jax_transformer import Config, Context, Variables

from . import answers, workings
from .answers import Chip

STAGES = {
    6: (
        "the chip",
        {
            "step_flops": "result",
            "step_bytes": "result",
            "product_seconds": "result",
            "flash_attention": "result_bhtk",
            "flash_kernel": "result_bhtk",
            "parallel_mlp": "result_btd",
            "fsdp_gradient": "loss grads",
        },
    )
}
_WHICH_SIZES = "Other models are right, so look at which sizes it uses, and for a fixed number."


def _lowered_step(config: Config, rows: int) -> Any:
    """The lesson's training step. Lowering needs only shapes, so the model can be of any size."""
    shapes = jt.variable_shapes(config)
    W = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    X_bt = jax.ShapeDtypeStruct((rows, config.n_ctx), np.int32)
    step = jax.jit(partial(jt.simplest_update, config=config, recipe=jt.Recipe()))
    return step.lower(jt.TrainState(np.int32(0), W, W, W), (X_bt, X_bt), None)


def compilers_flops(config: Config, rows: int) -> float:
    return float(_lowered_step(config, rows).cost_analysis()["flops"])


def compilers_bytes(config: Config, rows: int) -> float:
    plan = _lowered_step(config, rows).compile().memory_analysis()
    return float(plan.argument_size_in_bytes - 4)  # without the number of the step


def _plain_attention(Q: Any, K: Any, V: Any, *_: Any) -> Array:
    return jax.jit(partial(jt.attention, Context(Config())))(Q, K, V)


def _plain_mlp(X_btd: Any, up_df: Any, down_fd: Any, bias_d: Any, _: Mesh) -> Array:
    return jt.gelu(X_btd @ up_df) @ down_fd + bias_d


def _loss(variables: Variables, X_bt: Array, Y_bt: Array) -> Array:
    """That of a tiny model."""
    shape = variables["wte.weight"].shape
    probes.insist(
        shape == (24, 24),
        f"loss_fn needs the whole weights. It is given a table of the shape {shape}, and not "
        "(24, 24). Cut the first axis in in_specs, and join it again with all_gather and "
        "tiled=True.",
    )
    logits_btv = jnp.asarray(variables["wte.weight"])[X_bt] + variables["ln_f.bias"]
    return jt.cross_entropy(logits_btv, Y_bt).mean()


def _on_one_device(W: Variables, X_bt: Any, Y_bt: Any, loss_fn: Any, _: Mesh) -> Any:
    return jax.jit(jax.value_and_grad(loss_fn))(W, X_bt, Y_bt)


def _mesh(**axes: int) -> Mesh:
    shape = tuple(axes.values())
    return Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), tuple(axes))


class Cases:
    def __init__(self, tiny: bool) -> None:
        self.tiny = tiny
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 1.2, shape).round(1).astype(np.float32)

    def _models(self, unit: int) -> list[list[Any]]:
        """Random ones, from the smallest. Their widths and lengths are multiples of `unit`."""
        found = []
        for _ in range(200):
            layers, heads, rows = self.rng.integers(1, 10, 3).tolist()
            width, length, tokens = (unit * self.rng.integers(1, 30, 3)).tolist()
            config = Config(
                n_layer=layers, n_head=heads, n_embd=heads * width, n_ctx=length, n_vocab=tokens
            )
            found.append([config, rows])
        return sorted(found, key=lambda args: answers.step_bytes(*args))

    def step_flops(self) -> Iterator[Case]:
        """In each model, one more kind of product counts. No size is another, or 2, 3, 4 or 12."""
        case = partial(Case, tolerance=0.02, right=compilers_flops)
        wide = Config(n_layer=5, n_embd=8960, n_head=7, n_ctx=19, n_vocab=11)
        known = {"the FLOPs of a step for each FLOP of its forward pass": 3.0}
        known |= {"n_layer": 5, "n_head": 7, "n_ctx": 19}
        look = (
            "Here nearly all the work is in the layers' four matrices, so look at their count, "
            "and for any other term that is far too large, as with d or the rows squared."
        )
        yield case("for a wide model", [wide, 500], look=look, known=known)
        words = Config(n_layer=7, n_embd=1280, n_head=5, n_ctx=17, n_vocab=500_000)
        look = "The layers' matrices are right, so look at the product that gives the logits."
        yield case("for a large vocabulary", [words, 300], look=look)
        long = Config(n_layer=7, n_embd=1280, n_head=5, n_ctx=16_384, n_vocab=11)
        look = (
            "Here attention counts most. Look at its two products, in all heads and layers, "
            "forward and backward. The table of positions is in no product."
        )
        yield case("for a long context", [long, 13], look=look)
        for args in self._models(unit=256):
            yield Case("for another model", args, tolerance=0.02, look=_WHICH_SIZES)

    def step_bytes(self) -> Iterator[Case]:
        case = partial(Case, tolerance=1e-4)
        config = Config(n_layer=5, n_embd=14, n_head=7, n_ctx=11, n_vocab=17)
        look = (
            f"This model has {sum(map(np.prod, jt.variable_shapes(config).values())):,} weights, "
            "with biases and norms. Compare your count of them, and then look at what you "
            "multiply it by, and at the batch's two arrays."
        )
        known: dict[str, float] = {"the bytes of a number": 4}
        yield case("", [config, 19], right=compilers_bytes, look=look, known=known)
        for args in self._models(unit=1):
            yield case("for another model", args, look=_WHICH_SIZES)

    def product_seconds(self) -> Iterator[Case]:
        v5e, v3 = Chip(197e12, 819e9), Chip(123e12, 900e9)
        look = (
            "This product is far above the ridge, so look at its FLOPs, and at which time counts."
        )
        yield Case("for large matrices", [4096, 3072, 5120, v5e], look=look)
        look = "This product is below the ridge, so look at the bytes of all three matrices."
        yield Case("for a few rows", [24, 768, 3072, v5e], look=look)
        yield Case("for a short axis k", [1000, 64, 3000, v3], look=look)
        look = "It is right for a v5e, so look for a number that is written out."
        yield Case("near another chip's ridge", [200, 4096, 4096, v3], look=look)
        look = "Look at which of m, k and n each term has, and at how it rounds."
        for sizes in sorted((2 ** self.rng.uniform(0, 13, (200, 3))).astype(int).tolist(), key=sum):
            yield Case("for other sizes", [*sizes, Chip(275e12, 1200e9)], look=look)

    def _attention(self, *more: Any) -> Iterator[Case]:
        B, H, T, K, size = (1, 1, 4, 2, 2) if self.tiny else (2, 3, 24, 5, 8)
        Q, Ks, V = self.normal(3, B, H, T, K) + np.float32(0.013)  # so that no score is 0
        case = partial(Case, right=_plain_attention, tolerance=1e-4)
        look = (
            "Look at the scale, the mask and the last division, and in a kernel at which axis of "
            "the grid is which."
        )
        yield case("even with a single block", [Q, Ks, V, T, *more], look=look)
        look = (
            "One block is right, so look at which keys and values a later one reads, at the "
            "positions in its mask, and at how the sums so far are corrected."
        )
        yield case("for several blocks", [Q, Ks, V, size, *more], look=look)
        large = partial(case, probe=probes.jitted, tolerance=1e-3)
        yield large("under jit", [Q, Ks, V, size // 2, *more], look="Look at how it uses `size`.")
        look = "Other shapes are right, so look at how it finds a row, a head and a block."
        for shape in (2, 4, 8, 8), (1, 1, 3, 1):
            args = [*self.normal(3, *shape), shape[2] // 2, *more]
            yield large(f"for the shape {shape}", args, look=look)
        look = (
            "Ordinary scores are right, so look at the top that is subtracted, at what stands for "
            "-inf, and for any clip."
        )
        yield large("for scores in the hundreds", [Q * 10, Ks * 10, V, size, *more], look=look)
        look = "Other scores are right. A score of 0 is one like any other, and is not hidden."
        yield large("for scores of 0", [Q * 0, Ks, V, size, *more], look=look)
        look = "Ordinary scores are right, so look at the first top, and at what stands for -inf."
        low = [abs(Q) + 10, -abs(Ks) - 10, V, size, *more]
        yield large("for scores far below 0", low, look=look)
        look = "A hidden score must count for nothing, however large. Look at what stands for -inf."
        signs_s1 = np.where(np.arange(T) % 4 == 3, 1, -1)[:, None]
        apart = [Q * 0 + 30, np.float32(Ks / 100 + 30 / K**0.5 * signs_s1), V, size, *more]
        yield large("for scores of -900 and 900", apart, look=look)

    def flash_attention(self) -> Iterator[Case]:
        yield from self._attention()
        yield Case("in how it works", [*self.normal(3, 1, 2, 512, 5), 16], workings.in_blocks)

    def flash_kernel(self) -> Iterator[Case]:
        yield from self._attention(True)
        yield Case(
            "in how it works", [*self.normal(3, 1, 2, 256, 5), 16, True], workings.in_a_kernel
        )
        args = [*self.normal(3, 2, 3, 512, 64), 128, False]
        yield Case("when it is lowered for a TPU", args, workings.lowered_for_a_tpu)

    def parallel_mlp(self) -> Iterator[Case]:
        B, T, D, F = (2, 2, 2, 8) if self.tiny else (6, 5, 64, 192)
        arrays = [
            self.normal(B, T, D),
            self.normal(D, F) / 8,
            self.normal(F, D) / 8,
            self.normal(D),
        ]
        look = "Look at which axes are cut, and at what happens before the sum and after it."
        yield Case("", [*arrays, _mesh(model=8)], right=_plain_mlp, look=look)
        yield Case("in how it shares the work", [*arrays, _mesh(model=8)], workings.cut_by_model)
        look = 'It is right on 8 devices in a row, so look at how it counts those along "model".'
        for mesh in _mesh(data=2, model=4), _mesh(model=4, data=2):
            when = f"on the mesh {dict(mesh.shape)}"
            yield Case(when, [*arrays, mesh], probes.jitted, right=_plain_mlp, look=look)
        args = [*arrays, _mesh(data=2, model=4)]
        yield Case("in how it shares the work on a mesh of 2 by 4", args, workings.cut_by_model)

    def fsdp_gradient(self) -> Iterator[Case]:
        W = {"wte.weight": self.normal(24, 24), "ln_f.bias": self.normal(24)}
        args = [W, *self.rng.integers(24, size=(2, 16, 3), dtype=np.int32), _loss]
        look = 'Each result should be a mean along "data".'
        yield Case("", [*args, _mesh(data=8)], right=_on_one_device, look=look)
        yield Case("in how it shares the work", [*args, _mesh(data=8)], workings.stays_cut)
        look = 'It is right on 8 devices in a row, so look at how it counts those along "data".'
        for mesh in _mesh(data=4, model=2), _mesh(model=2, data=4):
            when = f"on the mesh {dict(mesh.shape)}"
            yield Case(when, [*args, mesh], probes.jitted, right=_on_one_device, look=look)
