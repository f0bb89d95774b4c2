"""The end of each program of this stage: all from the line THE RUN on goes below part one."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import default_rng

from jax_transformer import (
    Batch,
    Config,
    Context,
    Metrics,
    Recipe,
    TrainState,
    Variables,
    adamw,
    gradient,
    init_state,
    loss,
    simplest_rows,
    transformer,
)

# isort: split
# ==== THE RUN ====================================================================================

import sys
from pathlib import Path

from jax.sharding import Mesh, NamedSharding, PartitionSpec

CONFIG = Config(n_ctx=32, init_std=0.1, dropout=0.05)
RECIPE = Recipe(steps=300, batch_size=16, lr=0.01)
TEXT = Path("data/shakespeare.txt").read_bytes()
SPLIT = len(TEXT) * 9 // 10  # we train on what comes before, and validate on what comes after
WHOLE = PartitionSpec()  # each device has all of such an array,
ROWS = PartitionSpec("rows")  # and only some rows of such a one


def two_devices() -> Mesh:
    return Mesh(np.array(jax.devices()[:2]), ("rows",))


@partial(jax.jit, static_argnames=("config", "recipe"))
def update(
    state: TrainState, batch: Batch, key: Array, config: Config, recipe: Recipe
) -> tuple[TrainState, Metrics]:
    """One step. Each device takes half of the rows."""

    def on_one_device(variables: Variables, rows: Batch, key_b: Array) -> tuple:
        cx = Context(config, variables, key_b=key_b)
        return gradient(cx, *rows, loss_fn=lambda *own: jax.lax.pmean(loss(*own), "rows"))

    specs = WHOLE, ROWS, ROWS
    on_all = jax.shard_map(on_one_device, mesh=two_devices(), in_specs=specs, out_specs=WHOLE)
    value, grads = on_all(state.variables, batch, jax.random.split(key, recipe.batch_size))
    state, metrics = adamw(state, grads, recipe)
    return state, metrics | {"loss": value}


def held_out_rows(config: Config) -> Batch:
    """Some rows, spread over the text that is never trained on."""
    tokens = jnp.array(np.frombuffer(TEXT[SPLIT:], np.uint8), int)
    starts_b = np.linspace(0, len(tokens) - config.n_ctx - 1, 64, dtype=int)
    rows_bt = tokens[starts_b[:, None] + np.arange(config.n_ctx + 1)]
    return rows_bt[:, :-1], rows_bt[:, 1:]


def report(step: int, metrics: Metrics) -> dict[str, float]:
    numbers = {name: float(metrics[name]) for name in ("loss", "grad_norm", "val_loss")}
    print(f"step {step:>3}", *(f"{name} {x:.2f}" for name, x in numbers.items()), sep="  ")
    return numbers


def run(config: Config, recipe: Recipe) -> tuple[Variables, list[dict[str, float]]]:
    """Train a new model. Return its variables, and what was reported."""
    rng = default_rng(recipe.seed)
    key = jax.random.key(recipe.seed)
    cx = Context(config, seed=recipe.seed)
    text = TEXT[:SPLIT]
    loss(cx, *simplest_rows(text, config, recipe, rng))  # the first call makes the variables
    state = jax.device_put(init_state(cx.variables), NamedSharding(two_devices(), WHOLE))
    held_out = held_out_rows(config)

    @jax.jit
    def validate(variables: Variables, batch: Batch) -> Array:
        return loss(Context(config, variables), *batch)

    log = []
    for step in range(1, recipe.steps + 1):
        batch = simplest_rows(text, config, recipe, rng)
        key, own_key = jax.random.split(key)
        state, metrics = update(state, batch, own_key, config, recipe)
        if step == 1 or step % (recipe.steps // 10) == 0:
            metrics["val_loss"] = validate(state.variables, held_out)
            log.append(report(step, metrics))
    return state.variables, log


def sample(config: Config, variables: Variables, seed: int) -> bytes:
    """The name of a speaker, and 80 bytes more."""

    @jax.jit
    def draw(variables: Variables, X_1t: Array, length: int, key: Array) -> Array:
        logits_v = transformer(Context(config, variables), X_1t)[0, length - 1, :256]
        return jax.random.categorical(key, logits_v / 0.8)

    key = jax.random.key(seed)
    text = b"ROMEO.\n"
    for _ in range(80):
        window = list(text[-config.n_ctx :])
        X_1t = jnp.array([window + [0] * (config.n_ctx - len(window))])
        key, own_key = jax.random.split(key)
        text += bytes([int(draw(variables, X_1t, len(window), own_key))])
    return text


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    variables, _ = run(CONFIG, replace(RECIPE, seed=seed))
    print(sample(CONFIG, variables, seed))
