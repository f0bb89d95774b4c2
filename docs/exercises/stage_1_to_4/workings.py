"""Probes for what these exercises must do, beyond giving the right numbers."""

import inspect
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from checker import programs
from checker.probes import Facts, Function, Words, copies, insist, jitted, of_arrays, plain
from jax import Array

from jax_transformer import Context


def on_the_host(function: Function, tokens: np.ndarray, starts_b: np.ndarray, T: int) -> Any:
    return function(tokens.copy(), starts_b.copy(), T)


def one_table(variables: dict[str, Array], X_bt: Array) -> Array:
    """The logits of a tiny model."""
    return variables["wte.weight"][X_bt] * variables["ln_f.weight"] + variables["ln_f.bias"]


def on_one_table(probe: Function, gradient: Function, *args: Any) -> Any:
    """With a stand-in for `transformer`, whose gradient would take seconds without jit."""

    def transformer(cx: Context, X_bt: Array) -> Array:
        return one_table(cx.variables, X_bt)

    with patch.dict(inspect.unwrap(gradient).__globals__, transformer=transformer):
        return probe(gradient, *args)


def made(function: Function, cx: Context, *args: Any) -> Facts:
    """The variables that a first call asks for."""
    names, facts = {}, Facts()
    settings = f"an init_std of {cx.config.init_std} and {cx.config.n_layer} layers"

    class Recording(Context):
        def get_variable(self, name: str, shape: Any, mean: float = 0.0, std: float = 0.0) -> Array:
            if (whole := self.path + name) not in self.variables:
                names[whole] = 0
                facts[f"the shape of {whole!r}"] = Words(tuple(map(int, shape)))
                facts[f"the mean with which {whole!r} starts"] = Words(f"{mean:.3g}")
                facts[f"With {settings}, the std of {whole!r}"] = Words(f"{std:.3g}")
            return super().get_variable(name, tuple(shape), mean, std)

    function(Recording(cx.config, dict(cx.variables), cx.seed, cx.path), *copies(args))
    return Facts({"cx.variables": names} | facts)


def shares(draw: Function, key: Array, logits_v: np.ndarray, *how: Any) -> Facts:
    keys = jax.random.split(key, 40_000)
    tokens = np.asarray(jax.vmap(lambda key: draw(key, jnp.asarray(logits_v), *how))(keys))
    insist(tokens.ndim == 1, f"A token has the shape (), and this one has {tokens.shape[1:]}.")
    is_drawn = tokens[:, None] == np.arange(len(logits_v))
    return Facts({"the share of the draws that each token gets": is_drawn.mean(0).round(3)})


def shapes(function: Function, *args: Any) -> Facts:
    call, arrays = of_arrays(function, args)
    try:
        results = jax.tree.leaves(jax.eval_shape(call, arrays))
    except (TypeError, IndexError):  # it cannot be traced, of which a later case will say more
        results = jax.tree.leaves(plain(function, *args))
    return Facts({f"the shape of result {i}": Words(np.shape(A)) for i, A in enumerate(results)})


def by_hand(function: Function, *args: Any) -> None:
    insist(
        not programs.is_differentiated(programs.program(function, *args)),
        "It has JAX take a derivative, as jax.grad, jax.vjp and their relatives do. In this stage, "
        "you apply the chain rule yourself.",
    )


def compiled_once(
    step: Function, state: Any, X: Any, Y: Any, loss_fn: Function, recipe: Any
) -> None:
    calls, events = [], []

    def counted(*args: Any) -> Array:
        calls.append(args)
        return loss_fn(*args)

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event)

    plain(step, state, X, Y, counted, recipe)
    calls.clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    plain(step, state._replace(step=state.step + 1), Y, X, counted, recipe)
    is_compiled_again = any("backend_compile" in name for name in events)
    insist(
        not calls,
        "A second step runs loss_fn in Python again: there is no jit around it, or each step makes "
        "a new function to jit, which is then compiled anew.",
    )
    count = len(programs.program(step, state, X, Y, counted, recipe).eqns)
    insist(
        count < 6,
        "Only a part of the step is compiled. The update still runs in Python, which starts "
        f"{count} operations one by one. Put jit around the whole step.",
    )
    insist(
        not is_compiled_again,
        "A second step compiles again: each step makes a new function to jit, or has a static "
        "argument that changes.",
    )


def _inside_shard_map(function: Function, *args: Any) -> list[Any]:
    found = programs.equations(programs.program(function, *args), "shard_map")
    insist(found, "It does not use jax.shard_map, so one device does all the work.")
    return [inner for equation in found for inner in programs.inner_programs(equation)]


def of_its_shape(dropout: Function, key: Array, X_bd: np.ndarray, *more: Any) -> None:
    shape = getattr(plain(dropout, key, X_bd, *more), "shape", None)
    insist(shape, "It returns no array. It should call the function that shard_map makes.")
    insist(
        shape == X_bd.shape,
        f"The result has the shape {shape}, and should have {X_bd.shape}. in_specs must cut the "
        "rows of X among the devices, and out_specs must join the devices' rows again.",
    )


def masks(dropout: Function, key: Array, X_bd: np.ndarray, rate: float, mesh: Any) -> None:
    compiled = jax.jit(lambda key, X_bd: dropout(key, X_bd, rate, mesh))
    first, other = (np.asarray(compiled(key, X_bd)) for key in (key, jax.random.key(1)))
    is_kept = first != 0
    share, scales = 1 - is_kept.mean(), (first / X_bd)[is_kept]
    count = len(np.unique(is_kept, axis=0))
    insist(
        is_kept.any(1).all() or not is_kept.all(1).any(),
        "Whole rows are kept or zeroed. The mask needs an entry for each entry of X.",
    )
    insist(
        count > len(X_bd) // mesh.size,
        "All devices draw the same mask. Each needs a key of its own, made from its number.",
    )
    insist(
        count == len(X_bd),
        f"The {len(X_bd)} rows have only {count} different masks. Each device needs a key of its "
        "own, and a mask with the whole shape of its share.",
    )
    insist(
        abs(share - rate) < 0.025,
        f"It zeroes {share:.0%} of the entries, at a rate of {rate}. The rate is the chance of "
        "being zeroed, and 1 - rate that of being kept.",
    )
    insist(
        np.allclose(scales, 1 / (1 - rate), rtol=1e-4),
        f"The kept entries are multiplied by {np.median(scales):.4g}, at a rate of {rate}. Divide "
        "them by 1 - rate, so that the mean stays as it was.",
    )
    insist((first != other).any(), "Another key gives the same masks: it ignores `key`.")
    insist(
        len(np.unique(np.vstack([is_kept, other != 0]), axis=0)) == 2 * len(X_bd),
        "The masks of one key come again with another. Make each device's key with fold_in or "
        "split, and not by arithmetic.",
    )
    insist(
        (first == jitted(dropout, key, X_bd, rate, mesh)).all(),
        "The same key gives other masks: all that is random must come from `key`.",
    )
    shares = [
        variable
        for inner in _inside_shard_map(dropout, key, X_bd, rate, mesh)
        for equation in programs.equations(inner, "random_bits")
        for variable in equation.outvars
    ]
    insist(shares, "The mask is drawn outside shard_map. Let each device draw its own.")
    insist(
        max(map(programs.size, shares)) < X_bd.size,
        "Each device draws a mask for all the rows. Give it only its share of them.",
    )


def rows_of_a_device(
    function: Function, W: Any, X: Any, Y: Any, loss_fn: Function, mesh: Any
) -> None:
    seen = []

    def watched(variables: Any, X_bt: Array, Y_bt: Array) -> Array:
        seen.append(len(X_bt))
        return loss_fn(variables, X_bt, Y_bt)

    _inside_shard_map(function, W, X, Y, watched, mesh)
    insist(
        sum(seen) < len(X),
        f"The numbers are right, but loss_fn is given all {len(X)} rows, so no work is shared. Cut "
        "them with in_specs, and have the inner function use its own arguments, not the outer "
        "ones.",
    )
