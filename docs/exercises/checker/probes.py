"""Ways to call a function. Each gives its result, or else some Facts about what it did."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_transformer import Context

Function = Callable[..., Any]


class Facts(dict[str, Any]):
    """What a probe found, each under words that a message can quote."""


class Mistake(Exception):
    """One that needs no comparison with the right answer. Its text is the whole explanation."""


def _taken_apart(args: tuple) -> tuple[dict[int, Any], Callable[[dict[int, Any]], list]]:
    """The arrays among the arguments, and a way to make the arguments again from other arrays."""
    opened = [arg.variables if isinstance(arg, Context) else arg for arg in args]
    leaves, tree = jax.tree.flatten(opened)

    def put_together(arrays: dict[int, Any]) -> list:
        new = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [
            replace(old, variables=arg) if isinstance(old, Context) else arg
            for old, arg in zip(args, new, strict=True)
        ]

    is_array = (np.ndarray, np.generic, Array)
    return {i: A for i, A in enumerate(leaves) if isinstance(A, is_array)}, put_together


def _copies(args: tuple) -> list:
    """JAX's own, which the function may even donate."""
    arrays, put_together = _taken_apart(args)
    return put_together(jax.tree.map(lambda A: jax.device_put(A.copy()), arrays))


def plain(function: Function, *args: Any) -> Any:
    copies = _copies(args)
    before = jax.tree.leaves(copies)
    result = function(*copies)
    if list(map(id, jax.tree.leaves(copies))) != list(map(id, before)):
        raise Mistake(
            "It changes a dict that it was given, so the caller's old values are lost. "
            "JAX expects pure functions: fill a new dict, and return that."
        )
    return result


def on_the_host(function: Function, tokens: np.ndarray, starts_b: np.ndarray, T: int) -> Any:
    return function(tokens.copy(), starts_b.copy(), T)


def with_jit_off(function: Function, *args: Any) -> Any:
    with jax.disable_jit():
        return plain(function, *args)


def jitted(function: Function, *args: Any) -> Any:
    arrays, put_together = _taken_apart(args)
    return jax.jit(lambda arrays: function(*put_together(arrays)))(arrays)


def one_table(variables: dict[str, Array], X_bt: Array) -> Array:
    """The logits of a tiny model."""
    return variables["wte.weight"][X_bt] * variables["ln_f.weight"] + variables["ln_f.bias"]


def on_one_table(probe: Function, gradient: Function, *args: Any) -> Any:
    """With a stand-in for `transformer`, whose gradient would take seconds without jit."""

    def transformer(cx: Context, X_bt: Array) -> Array:
        return one_table(cx.variables, X_bt)

    with patch.dict(inspect.unwrap(gradient).__globals__, transformer=transformer):
        return probe(gradient, *args)


def differentiated(function: Function, *args: Any) -> Facts:
    arrays, put_together = _taken_apart(args)
    floats = {i: A for i, A in arrays.items() if A.dtype == np.float32}

    def total(floats: dict, arrays: dict) -> tuple[Array, Array]:
        result = function(*put_together(arrays | floats))
        weights = np.cos(np.arange(result.size)).reshape(result.shape)  # so that nothing cancels
        return (result * weights).sum(), result

    grads, result = jax.jit(jax.grad(total, has_aux=True))(floats, arrays)
    names = []  # one for each leaf, in the order of `_taken_apart`
    for number, arg in enumerate(args, 1):
        names += sorted(arg.variables) if isinstance(arg, Context) else [f"argument {number}"]
    return Facts({"the result": result} | {f"the gradient by {names[i]}": grads[i] for i in grads})


def made(function: Function, cx: Context, *args: Any) -> Facts:
    found = {}

    class Recording(Context):
        def get_variable(self, name: str, shape: Any, mean: float = 0.0, std: float = 0.0) -> Array:
            if self.path + name not in self.variables:
                found[self.path + name] = f"shape {shape}, mean {mean:.3g}, std {std:.3g}"
            return super().get_variable(name, shape, mean, std)

    function(Recording(cx.config, dict(cx.variables), cx.seed, cx.path), *_copies(args))
    return Facts({"cx.variables": found})


def shares(draw: Function, key: Array, logits_v: np.ndarray, *how: Any) -> Facts:
    keys = jax.random.split(key, 40_000)
    tokens = jax.vmap(lambda key: draw(key, jnp.asarray(logits_v), *how))(keys)
    is_drawn = np.asarray(tokens)[:, None] == np.arange(len(logits_v))
    return Facts({"each token's share of the draws": is_drawn.mean(0).round(3)})


def compilations(
    step: Function, state: Any, X: Any, Y: Any, loss_fn: Function, recipe: Any
) -> Facts:
    calls = []

    def counted(*args: Any) -> Array:
        calls.append(args)
        return loss_fn(*args)

    plain(step, state, X, Y, counted, recipe)
    calls.clear()
    plain(step, state._replace(step=state.step + 1), Y, X, counted, recipe)
    return Facts({"whether a second step runs loss_fn in Python again": bool(calls)})


def _uses_shard_map(function: Function, *args: Any) -> Facts:
    arrays, put_together = _taken_apart(args)
    program = jax.make_jaxpr(lambda arrays: function(*put_together(arrays)))(arrays)
    return Facts({"whether it uses shard_map": "shard_map" in str(program)})


def masks(dropout: Function, key: Array, X_bd: np.ndarray, *more: Any) -> Facts:
    keys = key, key, jax.random.key(1)
    first, again, other = (np.asarray(plain(dropout, key, X_bd, *more)) for key in keys)
    is_kept = first != 0
    return Facts(
        {
            "the share of zeros, roughly": round(1 - is_kept.mean(), 1),
            "each kept entry, over its input": np.unique((first / X_bd)[is_kept].round(3))[:3],
            "the number of different masks in 16 rows": len(np.unique(is_kept, axis=0)),
            "whether the same key gives the same masks": (first == again).all(),
            "whether another key gives other masks": (first != other).any(),
            **_uses_shard_map(dropout, key, X_bd, *more),
        }
    )


def rows_of_a_device(
    function: Function, W: Any, X: Any, Y: Any, loss_fn: Function, mesh: Any
) -> Facts:
    seen = []

    def watched(variables: Any, X_bt: Array, Y_bt: Array) -> Array:
        seen.append(len(X_bt))
        return loss_fn(variables, X_bt, Y_bt)

    facts = _uses_shard_map(function, W, X, Y, watched, mesh)
    return Facts({"how many of the 16 rows loss_fn gets at once": max(seen, default=0), **facts})
