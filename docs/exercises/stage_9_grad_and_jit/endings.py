"""What stage 9 ends with. All that begins with `mine.` is yours."""

from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_transformer as jt

PLAYS = (Path(__file__).resolve().parents[3] / "data/shakespeare.txt").read_bytes()
CONFIG = jt.Config(n_vocab=256, n_ctx=32, n_embd=32, n_head=4, n_layer=2, init_std=0.1)
RECIPE = jt.Recipe(steps=240, batch_size=8, lr=0.01, warmup=20)


def beside_a_jaxpr(mine: Any) -> None:
    x, W = np.ones((2, 3)), np.ones((3, 4))
    yours = mine.trace(lambda x, W: mine.tanh(x @ W) * 2, [x, W])
    jaxs = jax.make_jaxpr(lambda x, W: jnp.tanh(x @ W) * 2)(x, W)
    print(f"{'Your record of tanh(x @ W) * 2':40}jax.make_jaxpr's")
    for left, right in zip_longest(str(yours).split("\n"), str(jaxs).split("\n"), fillvalue=""):
        print(f"{left:40}{right}")


def three_surprises(mine: Any) -> None:
    def double(x: Any) -> Any:
        print("    `double` is called, with", x)
        return 2 * x

    print("\nUnder your jit, a print fires once for each shape, and shows no numbers:")
    fast = mine.jit(double)
    for x in [1, 2], [3, 4], [5, 6, 7]:
        print(f"  fast({x}) is {fast(np.array(x))}")
    print("An `if x > 0` fails, since one record must serve every x:")
    try:
        mine.jit(lambda x: x if x > 0 else 0)(1.0)
    except TypeError as error:
        print(f"  TypeError: {error}")
    found = mine.jit(lambda x: (x > 0) * x)(np.array([2, -3])) + 0
    print("  Use arithmetic instead. For [2, -3], `(x > 0) * x` gives", found)


def losses(variables: jt.Variables, gradient: Callable) -> list[float]:
    """Train with the lesson's batches and its Adam. Only the gradient is given."""
    adamw = jax.jit(jt.adamw, static_argnames="recipe")
    state, rng, found = jt.init_state(variables), np.random.default_rng(0), []
    for _ in range(RECIPE.steps):
        value, grads = gradient(state.variables, *jt.simplest_rows(PLAYS, CONFIG, RECIPE, rng))
        state, _ = adamw(state, grads, RECIPE)
        found.append(float(value))
    return found


def train(mine: Any) -> None:
    cx = jt.Context(CONFIG, seed=0)
    batch = jt.simplest_rows(PLAYS, CONFIG, RECIPE, np.random.default_rng(0))
    jax.eval_shape(lambda: jt.loss(cx, *batch))  # it makes the variables, in the order of their use
    your_loss, your_grads = mine.jit(mine.loss), mine.jit(mine.grad(mine.loss))

    def arguments(variables: jt.Variables, X_bt: Any, Y_bt: Any) -> list[np.ndarray]:
        one_hot_vv = np.eye(CONFIG.n_vocab)
        weights = [np.array(variables[path], float) for path in cx.variables]
        return [one_hot_vv[X_bt], one_hot_vv[Y_bt], *weights]

    def yours(variables: jt.Variables, X_bt: Any, Y_bt: Any) -> tuple:
        args = arguments(variables, X_bt, Y_bt)
        return your_loss(*args), dict(zip(cx.variables, your_grads(*args)[2:], strict=True))

    @jax.jit
    def jaxs(variables: jt.Variables, X_bt: Any, Y_bt: Any) -> tuple:
        return jt.gradient(jt.Context(CONFIG, variables), X_bt, Y_bt)

    print("\nGPT-2 learns the plays.\nstep  your jit(grad(loss))  the lesson, with JAX", flush=True)
    both = losses(cx.variables, yours), losses(cx.variables, jaxs)
    for step in *range(0, RECIPE.steps, 40), RECIPE.steps - 1:
        print(f"{step:>4}{both[0][step]:>22.4f}{both[1][step]:>22.4f}")

    args = arguments(cx.variables, *batch)
    record = mine.trace(lambda *args: mine.grad(mine.loss)(*args)[2:], args)
    before, after = len(record.steps), len(mine.prune(record).steps)
    print(f"\nThe gradient's record has {before} operations, and your `prune` leaves {after}.")
    print("The others were for the loss itself, and for the gradients of tokens and constants.")


def grad_and_jit(mine: Any) -> None:
    beside_a_jaxpr(mine)
    three_surprises(mine)
    train(mine)


ENDINGS = {9: grad_and_jit}
