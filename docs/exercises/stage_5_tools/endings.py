"""What stage 5 ends with. All that begins with `mine.` is yours."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_transformer as jt
from jax_transformer import Config, Context, Recipe, TrainState, Variables

from .workings import numbers_kept

PLAYS = (Path(__file__).resolve().parents[3] / "data/shakespeare.txt").read_bytes()
CONFIG = Config(n_vocab=128, n_ctx=48, n_layer=1, init_std=0.1)  # the plays are ASCII


def looped_blocks(config: Config, stacked: Variables, X_btd: Array) -> Array:
    for i in range(config.n_layer):
        variables = {name: W[i] for name, W in stacked.items()}
        X_btd = jt.block(Context(config, variables), X_btd)
    return X_btd


def compile_times(mine: Any) -> None:
    X_btd = jnp.zeros((4, 16, CONFIG.n_embd), np.float32)
    cx = Context(CONFIG, seed=0)
    jt.block(cx, X_btd)
    jax.jit(partial(jt.block, cx)).lower(X_btd).compile()  # the first time of all takes longer
    print("Seconds to compile the forward pass\nlayers   looped  scanned")
    for layers in 2, 48:
        stacked = {name: np.stack([W] * layers) for name, W in cx.variables.items()}
        print(f"{layers:>6}", end="")
        for blocks in looped_blocks, mine.scanned_blocks:
            start = time.perf_counter()
            jax.jit(partial(blocks, Config(n_layer=layers))).lower(stacked, X_btd).compile()
            print(f"{time.perf_counter() - start:>9.2f}", end="", flush=True)
        print()


def what_a_norm_keeps(mine: Any) -> None:
    def jaxs_own(X_btd: Array, gain_d: Array, bias_d: Array) -> Array:
        return jt.norm(Context(CONFIG, {"weight": gain_d, "bias": bias_d}), X_btd)

    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(8, 1024, 768), (768,), (768,)]]
    own, lean = (4 * numbers_kept(norm, *args) / 1e6 for norm in (jaxs_own, mine.lean_norm))
    print(f"\nFor 8 rows of GPT-2, the lesson's norm keeps {own:.0f} MB, and yours {lean:.0f} MB.")


def loss_fn(variables: Variables, X_bt: Array, Y_bt: Array) -> Array:
    return jt.loss(Context(CONFIG, variables), X_bt, Y_bt)


def train(mine: Any, X_bt: np.ndarray, Y_bt: np.ndarray) -> Variables:
    """Each batch is 4 parts of 4 lines, and the lines have unequal numbers of targets."""
    recipe = Recipe(steps=1000, lr=0.01)

    @jax.jit
    def step(state: TrainState, X_nbt: Array, Y_nbt: Array) -> tuple[TrainState, Array]:
        loss, grads = mine.accumulated_gradient(loss_fn, state.variables, X_nbt, Y_nbt)
        return jt.adamw(state, grads, recipe)[0], loss

    cx = Context(CONFIG, seed=0)
    jt.transformer(cx, jnp.zeros((1, 1), int))  # the first call makes the variables
    state = jt.init_state(cx.variables)
    print("\nLearning the lines of the plays")
    for rows_nb in np.random.default_rng(0).integers(len(X_bt), size=(recipe.steps, 4, 4)):
        state, loss = step(state, X_bt[rows_nb], Y_bt[rows_nb])
        if state.step == 1 or state.step % 250 == 0:
            print(f"step {state.step:>4}  loss {loss:.4f}", flush=True)
    return state.variables


def tools(mine: Any) -> None:
    compile_times(mine)
    what_a_norm_keeps(mine)

    lines = [line for line in PLAYS.splitlines() if 30 <= len(line) <= CONFIG.n_ctx]
    ids_bt = np.array([[10, *line, *[-1] * (CONFIG.n_ctx - len(line))] for line in lines])
    X_bt, Y_bt = ids_bt[:, :-1].clip(0), ids_bt[:, 1:]
    variables = train(mine, X_bt, Y_bt)

    each = jax.jit(partial(mine.per_example_gradients, loss_fn))(variables, X_bt[:400], Y_bt[:400])
    norm_b = np.sqrt(sum((G**2).reshape(len(G), -1).sum(1) for G in each.values()))
    for title, rows in ("largest", np.argsort(-norm_b)), ("smallest", np.argsort(norm_b)):
        print(f"\nOf 400 lines, these have the {title} gradients")
        for row in rows[:4]:
            print(f"{norm_b[row]:>6.2f}  {lines[row].decode()}")

    def logits_fn(ids_s: Array) -> Array:
        return jt.transformer(Context(CONFIG, variables), ids_s[None])[0] / 0.7  # the temperature

    sample = jax.jit(jax.vmap(partial(mine.scanned_sample, logits_fn, np.array([10]), 40)))
    print("\nThree lines, drawn by one compiled program")
    for ids in sample(jax.random.split(jax.random.key(0), 3)).tolist():
        print(f"  {bytes(ids).decode()}")


ENDINGS = {5: tools}
