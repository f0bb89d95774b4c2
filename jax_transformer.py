"""GPT-2 in plain jax.numpy. Read it top to bottom, or step through it in pdb.

    python jax_transformer.py my.txt     train on a text, and sample; --help lists the rest

Part one, what GPT-2 is, needs only jax and numpy: cut it off, and call `simplest_train`.
Part two, making it run, needs tpu_utils.py. gpt2_extras adds flags, saves and OpenAI's weights.

An array's name ends in its axes (a style, like the variable context, from joschu's jax-exp):

    b  row of the batch                  d  width of the model       v  vocabulary
    t  position of a token (a query)     h  attention head           f  width of the MLP, 4 d
    s  position looked at (a key)        k  width of a head, d / h
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray
from numpy.random import Generator, default_rng

# ==== PART ONE: WHAT GPT-2 IS ====================================================================
# ---- 1. Variables -------------------------------------------------------------------------------

UserError: type[ValueError] = ValueError  # for bad input, as opposed to a bug
Variables = dict[str, Any]  # path -> NumPy's or JAX's array, as in {"h.0.mlp.c_fc.weight": ...}


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Which GPT-2, and how to compute it. Annotated[int, "..."] is an int, and a flag's help."""

    n_vocab: int = 257  # the 256 bytes, and one token for the end of a text
    n_ctx: Annotated[int, "context: how many tokens the model sees at once"] = 64
    n_embd: Annotated[int, "width of the model"] = 64
    n_head: Annotated[int, "attention heads"] = 4
    n_layer: Annotated[int, "blocks"] = 2
    dropout: Annotated[float, "share of activations zeroed in training"] = 0.0
    init_std: Annotated[float, "size of the initial weights"] = 0.02
    dtype: Annotated[str, "float32 or bfloat16; the command line picks the faster"] = "float32"
    remat: Annotated[bool, "save memory by computing each block twice"] = False

    def __post_init__(self) -> None:
        for name in "n_vocab", "n_ctx", "n_embd", "n_head", "n_layer", "init_std":
            require(getattr(self, name) > 0, f"{name} must be above 0")
        require(self.n_embd % self.n_head == 0, f"n_head must divide n_embd ({self.n_embd})")
        require(0 <= self.dropout < 1, "dropout must be at least 0 and below 1")
        require(self.dtype in ("float32", "bfloat16"), "dtype must be float32 or bfloat16")


# Each random thing is a function of the seed, one of these purposes, and a step or a path. So no
# purpose disturbs another, and a run can resume without any generator's state.
_INIT, _DATA, _DROPOUT, _SAMPLE = range(4)


@dataclass(frozen=True)
class Context:
    """The weights, and where in the model we are. Every layer takes one, as `cx`.
    JAX transforms pure functions: all that they read comes in as an argument. So the weights live
    in one flat dict, not in layers. The first call gets a context with a `seed`, which fills the
    dict as the model asks. Later ones have no seed: they are frozen, and a new name fails."""

    config: Config
    variables: Variables = field(default_factory=dict, repr=False)  # too many to print
    seed: int | None = None
    path: str = ""
    key_b: Array | None = None  # in training, a random key (a seed, to JAX) for each row's dropout
    # It counts 0, 1, 2, ... All scopes share it, so each call of `next_keys` gets a new number.
    draws: Iterator[int] = field(default_factory=itertools.count, repr=False)
    start = 0  # the position of the first token that the model is given

    def scope(self, name: str) -> "Context":
        """The same variables, seen from one level further in."""
        return replace(self, path=f"{self.path}{name}.")

    def next_keys(self) -> Array:
        """A new random key for each row. The same key would always give the same numbers."""
        draw = next(self.draws)
        # fold_in makes a new key out of a key and a number.
        # vmap(f)(key_b) is np.stack([f(key) for key in key_b]), computed all at once.
        return jax.vmap(lambda key: jax.random.fold_in(key, draw))(self.key_b)

    def get_variable(self, name: str, shape: tuple, mean: float = 0.0, std: float = 0.0) -> Array:
        """The variable `name` in this scope. A new one is drawn from a normal distribution."""
        path = self.path + name
        if path not in self.variables:
            if self.seed is None:
                raise KeyError(f"there is no variable {path}, and this context is frozen")
            number = zlib.crc32(path.encode())  # any fixed way from a name to a number will do
            rng = default_rng([self.seed, _INIT, number])
            self.variables[path] = mean + std * rng.standard_normal(shape, np.float32)
        W = self.variables[path]
        if W.shape != shape:
            raise ValueError(f"{path} has shape {W.shape}, not {shape}")
        return jax.device_put(W) if isinstance(W, ndarray) else W  # to the CPU, GPU or TPU

    # The model calls these four, so that a subclass can change how it runs. Here they do little.

    def mark(self, name: str, X: Array) -> Array:
        """X, unchanged. A subclass can show it, or replace it, by its name."""
        return X

    def attend(self, attention: Callable, Q: Array, K: Array, V: Array) -> Array:
        """Call `attention`. A subclass can do that in pieces, or add earlier keys and values."""
        return attention(self, Q, K, V)

    def precision(self) -> str:
        """How exactly to multiply. Unless told, TPUs and recent GPUs first round float32."""
        return "highest" if self.config.dtype == "float32" else "default"

    def logits_dtype(self) -> str:
        return "float32"


# ---- 2. The model -------------------------------------------------------------------------------
# Activations have `config.dtype`. bfloat16 halves the memory traffic and is what a TPU multiplies,
# but keeps only three digits. So the weights stay in float32, and JAX adds up long sums in it.


def gelu(X: Array) -> Array:
    """A smooth max(X, 0), in the tanh form that GPT-2 was trained with."""
    return 0.5 * X * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))


def norm(cx: Context, X_btd: Array) -> Array:
    """Layer norm: give each position mean 0 and variance 1, then a learned gain and bias."""
    gain_d = cx.get_variable("weight", X_btd.shape[-1:], mean=1.0)
    bias_d = cx.get_variable("bias", X_btd.shape[-1:])
    centred_btd = X_btd - X_btd.mean(-1, keepdims=True, dtype=jnp.float32)
    variance_bt1 = (centred_btd * centred_btd).mean(-1, keepdims=True)
    unit_btd = centred_btd * jax.lax.rsqrt(variance_bt1 + 1e-5)  # rsqrt is 1 / sqrt
    return (unit_btd * gain_d + bias_d).astype(X_btd.dtype)


def dense(cx: Context, X: Array, n_out: int, residual: bool = False) -> Array:
    """X @ weight + bias, along the last axis."""
    # 2 * n_layer `residual` outputs get added up. Start each smaller, and the sum stays in scale.
    std = cx.config.init_std / math.sqrt(2 * cx.config.n_layer if residual else 1)
    weight = cx.get_variable("weight", (X.shape[-1], n_out), std=std)
    bias = cx.get_variable("bias", (n_out,))
    product = X @ weight.astype(X.dtype)
    return (product + bias).astype(X.dtype)  # the bias stays float32, and so does its gradient


def dropout(cx: Context, X: Array) -> Array:
    """In training, zero some entries at random, and scale up the rest to keep the mean."""
    if cx.key_b is None or cx.config.dropout == 0:
        return X
    keep = 1 - cx.config.dropout

    def on_one_row(key: Array, row: Array) -> Array:
        key = jax.random.fold_in(key, row.size)  # with one key, two sizes still get unrelated masks
        is_kept = jax.random.bernoulli(key, keep, row.shape)
        return jnp.where(is_kept, row / keep, 0)

    return jax.vmap(on_one_row)(cx.next_keys(), X)  # row i gets key i


def attention(cx: Context, Q_bhtk: Array, K_bhsk: Array, V_bhsk: Array) -> Array:
    """softmax(Q K' / sqrt(k)) V. Each position has a query (what it seeks), a key (what it offers:
    no random key) and a value. It averages the values, by how well its query matches their keys."""
    Q_bhtk = Q_bhtk / math.sqrt(Q_bhtk.shape[-1])
    scores_bhts = jnp.einsum("bhtk,bhsk->bhts", Q_bhtk, K_bhsk).astype(jnp.float32)
    T, S = scores_bhts.shape[2:]
    distance_ts = cx.start + jnp.arange(T)[:, None] - jnp.arange(S)  # how far back s lies from t
    visible_ts = distance_ts >= 0  # the causal mask: no looking ahead
    scores_bhts = jnp.where(visible_ts, cx.mark("scores", scores_bhts), -jnp.inf)
    # The softmax. Subtracting the largest keeps exp finite. It cancels out, so needs no gradient.
    # Written out, it divides in `config.dtype`, which a TPU should do faster than jax.nn.softmax.
    top_bht1 = jax.lax.stop_gradient(scores_bhts.max(-1, keepdims=True))
    exp_bhts = jnp.exp(scores_bhts - top_bht1).astype(V_bhsk.dtype)
    probabilities_bhts = cx.mark("probabilities", exp_bhts / exp_bhts.sum(-1, keepdims=True))
    return dropout(cx, probabilities_bhts) @ V_bhsk


def _split_heads(X_btd: Array, n_head: int) -> Array:
    B, T, D = X_btd.shape
    return X_btd.reshape(B, T, n_head, D // n_head).swapaxes(1, 2)


def attn(cx: Context, X_btd: Array) -> Array:
    """Each head asks its own question of the earlier positions, and the answers are mixed."""
    B, T, D = X_btd.shape
    Q_btd, K_btd, V_btd = jnp.split(dense(cx.scope("c_attn"), X_btd, 3 * D), 3, axis=-1)
    Q_bhtk = cx.mark("queries", _split_heads(Q_btd, cx.config.n_head))
    K_bhtk = cx.mark("keys", _split_heads(K_btd, cx.config.n_head))
    V_bhtk = cx.mark("values", _split_heads(V_btd, cx.config.n_head))
    A_bhtk = cx.mark("heads", cx.attend(attention, Q_bhtk, K_bhtk, V_bhtk))
    A_btd = A_bhtk.swapaxes(1, 2).reshape(B, T, D)
    return cx.mark("output", dropout(cx, dense(cx.scope("c_proj"), A_btd, D, residual=True)))


def mlp(cx: Context, X_btd: Array) -> Array:
    """Each position on its own: widen by four, bend, and come back."""
    D = X_btd.shape[-1]
    H_btf = cx.mark("hidden", gelu(dense(cx.scope("c_fc"), X_btd, 4 * D)))
    return cx.mark("output", dropout(cx, dense(cx.scope("c_proj"), H_btf, D, residual=True)))


def block(cx: Context, X_btd: Array) -> Array:
    """Positions talk to each other, then each thinks alone. Both add to X, the residual stream."""
    X_btd = X_btd + attn(cx.scope("attn"), norm(cx.scope("ln_1"), X_btd))
    X_btd = X_btd + mlp(cx.scope("mlp"), norm(cx.scope("ln_2"), X_btd))
    return cx.mark("residual", X_btd)


def embed(cx: Context, X_bt: Array) -> Array:
    """The embedding: a vector for each token, plus one for where it stands."""
    config = cx.config
    T = X_bt.shape[1]
    require(T <= config.n_ctx, f"{T} tokens do not fit a context of {config.n_ctx}")
    token_vd = cx.get_variable("wte.weight", (config.n_vocab, config.n_embd), std=config.init_std)
    position_sd = cx.get_variable("wpe.weight", (config.n_ctx, config.n_embd), std=config.init_std)
    position_td = jax.lax.dynamic_slice_in_dim(position_sd, cx.start, T)  # [start : start + T]
    X_btd = jnp.take(token_vd, X_bt, axis=0) + position_td
    return cx.mark("embedding", dropout(cx, X_btd.astype(config.dtype)))


def unembed(cx: Context, X_btd: Array) -> Array:
    """Logits: how well each position matches each token's vector. `embed` has the same table."""
    token_vd = cx.get_variable("wte.weight", (cx.config.n_vocab, cx.config.n_embd))
    if X_btd.dtype == jnp.bfloat16:
        # GPT-2's logits lie near -100, where bfloat16 is coarse. Taking the mean row off the table
        # moves all of a position's logits alike, which a softmax ignores.
        token_vd = token_vd - jax.lax.stop_gradient(token_vd.mean(0))
    X_btd = cx.mark("final", norm(cx.scope("ln_f"), X_btd))
    token_vd = token_vd.astype(X_btd.dtype)
    # inner is X_btd @ token_vd.T, but with it sampling on a CPU is several times faster.
    logits_btv = jnp.inner(X_btd, token_vd, preferred_element_type=cx.logits_dtype())
    return cx.mark("logits", logits_btv.astype(jnp.float32))


def transformer(cx: Context, X_bt: Array) -> Array:
    """Token ids in; out come, for each position, float32 logits of the token after it."""
    with jax.default_matmul_precision(cx.precision()):
        X_btd = embed(cx, X_bt)
        for i in range(cx.config.n_layer):
            layer: Callable = partial(block, cx.scope(f"h.{i}"))
            if cx.config.remat:  # a gradient needs the block's activations: keep none, redo them
                layer = jax.checkpoint(layer)
            X_btd = layer(X_btd)
        return unembed(cx, X_btd)


# ---- 3. Learning --------------------------------------------------------------------------------
# X_bt holds the inputs, and Y_bt the target that should follow each. A Y of -1 is no target.

Batch = tuple  # X_bt, Y_bt, and any more arrays that a loss of your own takes
Metrics = dict[str, Array]  # numbers for the log
Loss = Array | Metrics  # one number, or a dict with that number under "loss"
LossFn = Callable  # a function like `loss`


def cross_entropy(logits_btv: Array, Y_bt: Array) -> Array:
    """The surprise at each target, in nats: -log of exp(its logit) / sum(exp(logits))."""
    is_target_btv = Y_bt[..., None] == np.arange(logits_btv.shape[-1])
    target_bt = logits_btv.sum(-1, where=is_target_btv)  # on a TPU, faster than indexing
    return jnp.where(Y_bt >= 0, jax.nn.logsumexp(logits_btv, axis=-1) - target_bt, 0)


def surprises(cx: Context, X_bt: Array, Y_bt: Array) -> Array:
    """What we judge a model by. Training lowers `loss`, so you can edit that and still compare."""
    return cross_entropy(transformer(cx, X_bt), Y_bt)


def loss(cx: Context, X_bt: Array, Y_bt: Array) -> Array:
    """What training lowers. Add what you like, or return {"loss": it, ...} to log more means."""
    logits_btv = transformer(cx, X_bt)
    surprise_bt = cross_entropy(logits_btv, Y_bt)
    return surprise_bt.mean(where=Y_bt >= 0)


def _as_metrics(value: Loss) -> Metrics:
    return value if isinstance(value, dict) else {"loss": value}


def gradient(
    cx: Context, X_bt: Array, Y_bt: Array, *more: Any, loss_fn: LossFn | None = None
) -> tuple[Loss, Variables]:
    """The loss, and how it changes with each weight: a dict of the same shapes as the variables."""
    loss_fn = loss_fn or loss

    # jax.grad differentiates by a function's first argument, so that has to be the variables.
    def loss_of(variables: Variables) -> tuple:
        value = loss_fn(replace(cx, variables=variables), X_bt, Y_bt, *more)
        n_added = len(variables) - len(cx.variables)  # to JAX's copy; those would get no gradient
        require(n_added == 0, "the variables must be made first: call loss(cx, X_bt, Y_bt) once")
        return _as_metrics(value)["loss"], value

    # It runs `loss_of`, and then the chain rule from the last operation back to the first.
    grads, value = jax.grad(loss_of, has_aux=True)(cx.variables)  # aux: pass the second result on
    return value, grads


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train."""

    steps: Annotated[int, "updates in the whole run"] = 1000
    batch_size: Annotated[int, "rows in one update, over all devices"] = 32
    lr: Annotated[float, "peak learning rate"] = 1e-3
    warmup: Annotated[int, "updates over which the rate rises"] = 40
    beta1: Annotated[float, "Adam's memory for gradients"] = 0.9
    beta2: Annotated[float, "Adam's memory for squared gradients"] = 0.99
    weight_decay: Annotated[float, "pull of the matrices toward zero"] = 0.1
    clip: Annotated[float, "largest norm of the gradient"] = 1.0
    accumulate: Annotated[int, "save memory by cutting the batch into this many"] = 1
    shard_adam: Annotated[bool, "save memory: a device keeps only its share of Adam"] = False
    seed: Annotated[int, "of initial weights, batches and dropout"] = 0

    def __post_init__(self) -> None:
        for name in "steps", "batch_size", "lr", "clip", "accumulate":
            require(getattr(self, name) > 0, f"{name} must be above 0")
        require(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "beta1 and beta2 must be below 1")


class TrainState(NamedTuple):
    """All that changes in training. JAX takes such nests of tuples, dicts and arrays wherever it
    takes an array. It calls them pytrees, and `jax.tree.map` applies a function to their arrays."""

    step: Any  # updates done
    variables: Variables
    mean: Variables  # Adam's running mean of each gradient,
    square: Variables  # and of its square


def init_state(variables: Variables) -> TrainState:
    """The state before any update. The variables are copied: part two reuses a state's memory."""
    zeros = jax.tree.map(lambda W: np.zeros(W.shape, np.float32), variables)
    return TrainState(np.int32(0), deepcopy(variables), zeros, zeros)


def learning_rate(step: Array | int, recipe: Recipe) -> Array:
    """The rate of update 1, 2, ...: it rises, holds, and falls to zero in the second half."""
    rising = step / max(recipe.warmup, 1)
    falling = (recipe.steps - step + 1) / (recipe.steps / 2)
    return recipe.lr * jnp.clip(jnp.minimum(rising, falling), 0, 1)


def adamw(state: TrainState, grads: Variables, recipe: Recipe) -> tuple[TrainState, Metrics]:
    """Move each weight by about the learning rate, in the direction its gradients agree on.
    After `recipe.steps` updates the rate is zero, and the weights stop moving."""
    step = state.step + 1
    beta1, beta2 = recipe.beta1, recipe.beta2
    lr = learning_rate(step, recipe)
    grad_norm = jnp.sqrt(sum((G * G).sum() for G in grads.values()))
    shrink = jnp.minimum(1, recipe.clip / grad_norm)  # so that one bad batch does little harm
    # The running means start at zero. These are the shares of them that gradients have filled.
    filled1 = 1 - beta1**step
    filled2 = 1 - beta2**step
    variables = {}  # JAX's arrays never change: we make new ones
    mean = {}
    square = {}
    for path, W in state.variables.items():
        G = shrink * grads[path]
        mean[path] = beta1 * state.mean[path] + (1 - beta1) * G
        square[path] = beta2 * state.square[path] + (1 - beta2) * G * G
        direction = mean[path] / filled1 / (jnp.sqrt(square[path] / filled2) + 1e-8)
        decay = recipe.weight_decay if W.ndim > 1 else 0.0  # not gains and biases
        update = -lr * (direction + decay * W)
        variables[path] = W + update
    return TrainState(step, variables, mean, square), {"grad_norm": grad_norm, "lr": lr}


def _require_bytes(text: bytes, config: Config) -> None:
    require(not isinstance(text, str), 'a token is a byte, so encode the text: "To be".encode()')
    require(config.n_vocab >= 256, "n_vocab must be at least 256, for the bytes")


def simplest_rows(text: bytes, config: Config, recipe: Recipe, rng: Generator) -> Batch:
    """Inputs from random places in the text, and their targets."""
    _require_bytes(text, config)
    require(len(text) > config.n_ctx, f"training needs more than {config.n_ctx} bytes")
    starts_b = rng.integers(len(text) - config.n_ctx, size=recipe.batch_size)
    rows_bt = jnp.array([list(text[start : start + config.n_ctx + 1]) for start in starts_b])
    return rows_bt[:, :-1], rows_bt[:, 1:]  # a token's target is the token after it


# Your first jit: take the # off the line with the @, and training is three to four times faster.
# jit runs the function once on tracers, arrays with a shape but no numbers, and compiles what it
# saw. Static arguments stay ordinary Python values. We leave it off, so that pdb sees numbers.
# @partial(jax.jit, static_argnames=("config", "recipe"))
def simplest_update(
    state: TrainState, batch: Batch, key_b: Array, config: Config, recipe: Recipe
) -> tuple[TrainState, Loss]:
    """One step downhill: the new state, and the loss of the old one."""
    cx = Context(config, state.variables, key_b=key_b)
    value, grads = gradient(cx, *batch)
    state, _ = adamw(state, grads, recipe)
    return state, value


def simplest_train(
    text: bytes, config: Config, recipe: Recipe, rng: Generator | None = None
) -> tuple[Variables, list[float]]:
    """Learn a text, with a token for each byte. Return the variables, and each step's loss."""
    rng = rng or default_rng([recipe.seed, _DATA])
    cx = Context(config, seed=recipe.seed)
    X_bt, Y_bt = simplest_rows(text, config, recipe, rng)
    loss(cx, X_bt, Y_bt)  # the first call makes the variables
    state = init_state(cx.variables)
    losses = []
    for step in range(recipe.steps):
        key = jax.random.key(rng.integers(2**31))
        key_b = jax.random.split(key, recipe.batch_size)  # a random key for each row's dropout
        batch = simplest_rows(text, config, recipe, rng)
        state, value = simplest_update(state, batch, key_b, config, recipe)
        losses.append(float(_as_metrics(value)["loss"]))
        if step % 50 == 0:
            print(f"step {step:>3}  loss", value)
    return state.variables, losses


def simplest_sample(
    config: Config,
    variables: Variables,
    prompt: bytes,
    tokens: int = 200,
    temperature: float = 0.8,  # 0 takes the likeliest byte; 1 draws as the model predicts
    rng: Generator | None = None,  # for another sample, pass another
) -> bytes:
    """The bytes that follow `prompt`. Each is drawn by its probability, and then fed back in."""
    _require_bytes(prompt, config)
    require(prompt, r'the prompt needs at least one byte, such as b"\n"')
    require(temperature >= 0, "temperature must be at least 0")
    rng = rng or default_rng([0, _SAMPLE])
    cx = Context(config, variables)
    text = prompt
    for _ in range(tokens):
        window = list(text[-config.n_ctx :])
        # JAX compiles each operation anew for each shape, so we always feed the same one.
        padding = [0] * (config.n_ctx - len(window))  # it lies ahead, so the causal mask hides it
        logits_btv = np.asarray(transformer(cx, jnp.array([window + padding])))
        logits_v = logits_btv[0, len(window) - 1, :256]  # of the byte after the last real one
        # With Gumbel noise added, the largest logit is a draw from softmax(logits / temperature).
        noise_v = temperature * rng.gumbel(size=256)
        text = text + bytes([np.argmax(logits_v + noise_v)])
    return text[len(prompt) :]


def simplest_run(text: bytes, config: Config, recipe: Recipe) -> bytes:
    """Learn a text, and then write 200 bytes more."""
    rng = default_rng([recipe.seed, _DATA])
    variables, _ = simplest_train(text, config, recipe, rng)
    return simplest_sample(config, variables, text, rng=rng)


# ==== PART TWO: MAKING IT RUN ====================================================================
# Part one is slow in four ways, and sections 4 to 7 remove one each. It computes attention scores
# that it then masks (4). It starts each operation from Python, on one device (5). That device waits
# for every batch (6). And it feeds the whole window again for each new token (7).
# Some remedies are shortcuts, which are right for GPT-2 but may be wrong for an edit of yours.
# Section 8 tries those on your own model, before they are taken.
#
# From here on the model mostly runs under jit. That calls a function once on tracers, arrays with a
# shape but no numbers, and compiles what it saw into one program, for those shapes only.

import sys
from bdb import BdbQuit
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import tpu_utils
from tpu_utils import Mesh

# Part one stands alone, so it has a plain ValueError for bad input. From here on `require` raises
# this kind of ValueError, which the command line shows in one line, with no traceback.
UserError = tpu_utils.UserError

# ---- 4. A context that changes how the model runs -----------------------------------------------

Cache = dict[str, Array]  # path -> the keys, or the values, of one attention layer


class Shortcuts(NamedTuple):
    """Faster ways to the gradient. `train` has `try_shortcuts` choose among them."""

    blocked: bool = False  # call `attention` on a few queries at a time
    rounded: bool = False  # keep logits in bfloat16: good enough for a gradient, not for a score
    forgetful: bool = False  # redo each block for the gradient: on a CPU, faster than keeping it
    cut: bool = False  # cut the batch ourselves, among devices and into parts: see section 5
    by_rows: bool = False  # for `cut`: the loss is a mean over rows, and not over targets


NO_SHORTCUTS = Shortcuts()


def _numbered(path: str, seen: list[str]) -> str:
    """Layers that share a scope share its paths. This gives `path`, then `path#2`, and so on."""
    seen.append(path)
    times = seen.count(path)
    return path if times == 1 else f"{path}#{times}"


@dataclass(frozen=True)
class VariableContext(Context):
    """The model stays as it is. Only through its context does part two change how it runs."""

    cache: Cache | None = field(default=None, repr=False)  # of earlier tokens, in sampling
    start: Any = 0  # how many of those there are: an int, or under jit a tracer of one
    watch: Any = None  # a function, which is given the path and the array of each `mark`
    shortcuts: Shortcuts = NO_SHORTCUTS
    updated: list[str] = field(default_factory=list, repr=False)  # paths that `remember` has seen

    def mark(self, name: str, X: Array) -> Array:
        return self.watch(self.path + name, X) if self.watch else X

    def attend(self, attention: Callable, Q: Array, K: Array, V: Array) -> Array:
        if self.cache is not None:
            K = self.remember(self.cache, "keys", K)
            V = self.remember(self.cache, "values", V)
        with jax.named_scope(self.path + "attention"):  # a label in profiles
            if self.shortcuts.blocked:
                return blocked_attention(self, Q, K, V, attention)
            return attention(self, Q, K, V)

    def remember(self, cache: Cache, name: str, new_bhtk: Array) -> Array:
        """A token's keys and values never change, so sampling keeps them. Put the new ones after
        the old, and return them all. The slots that are still empty lie in the masked future."""
        path = _numbered(self.path + name, self.updated)
        if len(self.updated) == len(cache):  # the last layer: the model's next call starts over
            self.updated.clear()
        B, H, _, K = new_bhtk.shape
        # For one row, the cache has no axis b. With one, JAX's compiler would copy it every time.
        new = new_bhtk[0] if B == 1 else new_bhtk
        # This is NumPy's `cache[path][..., start : start + T, :] = new`, but start may be a tracer.
        cache[path] = jax.lax.dynamic_update_slice_in_dim(cache[path], new, self.start, axis=-2)
        return cache[path].reshape(B, H, -1, K)

    def precision(self) -> str:
        if self.cache and jax.default_backend() == "cpu":
            return "default"  # a CPU's float32 is exact anyway; insisting slows sampling fivefold
        return super().precision()

    def logits_dtype(self) -> str:
        return self.config.dtype if self.shortcuts.rounded else "float32"


def blocked_attention(
    cx: VariableContext, Q_bhtk: Array, K_bhsk: Array, V_bhsk: Array, attend: Callable | None = None
) -> Array:
    """Give `attend` 128 queries at a time, and no key past the last of them. The mask would hide
    those keys anyway, and in a row of 1,024 tokens, 44% of the scores are never computed."""
    attend = attend or attention
    firsts = range(0, Q_bhtk.shape[2], 128)
    same_draws = itertools.tee(cx.draws, len(firsts))  # or a head that is dropped would come back
    blocks = []
    for first, draws in zip(firsts, same_draws, strict=True):
        last = first + 128
        on_block: Callable = partial(attend, replace(cx, start=first, draws=draws))
        if cx.shortcuts.forgetful:
            on_block = jax.checkpoint(on_block)
        blocks.append(on_block(Q_bhtk[:, :, first:last], K_bhsk[:, :, :last], V_bhsk[:, :, :last]))
    return jnp.concatenate(blocks, axis=2)


def _checked(config: Config, ids: Any, lowest: int = 0) -> ndarray:
    """JAX does not check indices: an id out of range would give a wrong row or NaN, no error."""
    with suppress(ValueError):  # the rows are empty, or differ in length
        ids = np.asarray(ids)
        is_table = ids.dtype.kind in "iu" and ids.ndim == 2
        if is_table and lowest <= ids.min() and ids.max() < config.n_vocab:
            return ids.astype("int32")
    raise UserError(
        f"tokens must be integer ids from {lowest} to {config.n_vocab - 1}: encode a text as one "
        "row, and give a batch as rows of one length, such as [[1, 2], [3, 4]]"
    )


def activations(
    config: Config,
    variables: Variables,
    X_bt: Any,
    edits: dict | None = None,
    cache: Cache | None = None,  # this and `start` are for `generate`
    start: int = 0,
) -> dict[str, Array]:
    """All that the model marks, by path. `edits[path](X)` takes the place of the X at that path."""
    edits = edits or {}
    found = {}
    seen: list[str] = []

    def watch(path: str, X: Array) -> Array:
        path = _numbered(path, seen)
        if path in edits:
            X = jnp.asarray(edits[path](X), X.dtype)
        found[path] = X
        return X

    if not isinstance(X_bt, jax.core.Tracer):  # under jit it has a shape, and no numbers to check
        X_bt = jnp.asarray(_checked(config, X_bt))
    config = replace(config, remat=False)  # remat would turn the numbers into tracers
    transformer(VariableContext(config, variables, cache=cache, start=start, watch=watch), X_bt)
    for path in edits:
        require(path in found, f"the model marks no {path!r}")
    return found


# ---- 5. The training step -----------------------------------------------------------------------
# Data parallelism: every device has all the weights, and takes some rows of the batch. A `mesh`
# lists the devices. jit can share out the rows for us. Or we cut the batch ourselves, with JAX's
# shard_map, and then decide what each device does: to save memory, it can take its rows in parts.
# The pieces can differ in their count of targets, so the mean of their means would be wrong. We add
# up sums and counts, and divide once at the end.


def _sums(cx: VariableContext, rows: Batch, loss_fn: LossFn | None) -> tuple:
    """How many things the loss is a mean over, and the loss and its gradient times that count."""
    value, grads = gradient(cx, *rows, loss_fn=loss_fn)
    Y_bt = rows[1]
    count: Any = len(Y_bt)  # for a batch that is not cut, any count will do, since it cancels
    if cx.shortcuts.cut and not cx.shortcuts.by_rows:
        count = (Y_bt >= 0).sum()
    if isinstance(value, dict) and "count" in value:  # a loss may say so itself
        count = value.pop("count")

    def as_sum(mean: Array) -> Array:
        return jnp.where(count == 0, 0, count * mean)  # the mean of nothing is NaN

    return count, jax.tree.map(as_sum, value), jax.tree.map(as_sum, grads)


def loss_and_gradients(
    state: TrainState,
    batch: Batch,
    config: Config,
    recipe: Recipe,
    mesh: Mesh,
    loss_fn: LossFn | None = None,
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> tuple:
    """`gradient`, on all the devices that `mesh` lists."""

    def on_some_rows(variables: Variables, rows: Batch, key: Array) -> tuple:
        key_b = jax.random.split(key, len(rows[0]))  # a key a row, so parts change no dropout mask
        cx = VariableContext(config, variables, key_b=key_b, shortcuts=shortcuts)
        if shortcuts.cut:
            return _accumulated(cx, rows, loss_fn, recipe.accumulate)
        return _sums(cx, rows, loss_fn)

    key = tpu_utils.fold_key(jax.random.key(recipe.seed), _DROPOUT, state.step)
    if shortcuts.cut:
        # Each device runs this on its own rows, and the results are averaged. That divides the sums
        # and the count alike, so their ratio still holds.
        on_each_device = tpu_utils.data_parallel(on_some_rows, mesh)
        count, value, grads = on_each_device(state.variables, batch, key)
    else:
        # It gets the whole batch, with the key that device 0 would get, and jit shares it out.
        count, value, grads = on_some_rows(state.variables, batch, tpu_utils.fold_key(key, 0))
    count = jnp.where(count == 0, 1, count)  # with no targets the sums are 0, and stay so
    return jax.tree.map(lambda total: total / count, (value, grads))


def _accumulated(cx: VariableContext, rows: Batch, loss_fn: LossFn | None, parts: int) -> tuple:
    """Gradient accumulation: `_sums`, with only one part of the rows in memory at a time."""

    def add(total_grads: Variables, part: tuple) -> tuple[Any, Any]:
        key_b, rows = part
        count, value, grads = _sums(replace(cx, key_b=key_b), rows, loss_fn)
        return jax.tree.map(jnp.add, total_grads, grads), (count, value)

    # Cut the rows of each array into parts: from the shape (b, ...) to (parts, b / parts, ...).
    all_parts = jax.tree.map(lambda A: A.reshape(parts, -1, *A.shape[1:]), (cx.key_b, rows))
    zeros = jax.tree.map(jnp.zeros_like, cx.variables)
    # scan is `for part in all_parts: total, small = add(total, part)`, with `add` compiled once.
    # It returns the last total, and all the small results in a stack.
    grads, stacked = jax.lax.scan(add, zeros, all_parts)
    count, value = jax.tree.map(lambda A: A.sum(0), stacked)
    return count, value, grads


def state_layout(state: TrainState, recipe: Recipe, mesh: Mesh) -> TrainState:
    """Where the state lives. Every device needs all the weights, but a share of Adam's will do."""
    layout = tpu_utils.shardings(state, mesh, cut=recipe.shard_adam)
    return layout._replace(variables=tpu_utils.shardings(state.variables, mesh))


_STATIC = "config", "recipe", "mesh", "loss_fn", "shortcuts"


# Static arguments stay ordinary Python values, and the others become tracers. Later calls skip
# Python, unless a shape or a static argument has changed. The old state is donated: the new one is
# written over it, so the weights are in memory only once.
@partial(jax.jit, static_argnames=_STATIC, donate_argnames="state")
def train_step(
    state: TrainState,
    batch: Batch,
    config: Config,
    recipe: Recipe,
    mesh: Mesh,
    loss_fn: LossFn | None = None,
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> tuple[TrainState, Metrics]:
    """One update, on one core or on a pod."""
    value, grads = loss_and_gradients(state, batch, config, recipe, mesh, loss_fn, shortcuts)
    with jax.named_scope("adamw"):
        state, metrics = adamw(state, grads, recipe)
    # We say only where the result must lie. The compiler works out what devices tell each other.
    state = jax.lax.with_sharding_constraint(state, state_layout(state, recipe, mesh))
    return state, _as_metrics(value) | metrics


# ---- 6. The training loop -----------------------------------------------------------------------

# A text as one long row of ids: a list, an array, or a Corpus, which reads like one. For `train`,
# it can also be a function from the numbers of rows to those rows.
Tokens = Any


def _indexable(tokens: Tokens) -> Tokens:
    """A list or bytes becomes an array. The rest may be huge, and stays where it is."""
    return np.array(list(tokens)) if isinstance(tokens, Sequence) else tokens


def windows(config: Config, tokens: Tokens, starts_b: ndarray) -> Batch:
    """A row of inputs from each start, and the same row one token later as its targets."""
    positions_bt = starts_b[:, None] + np.arange(config.n_ctx + 1)
    last = len(tokens) - 1  # a row that goes past it is padded, and has no targets there
    rows_bt = _checked(config, tokens[np.minimum(positions_bt, last)])
    targets_bt = np.where(positions_bt > last, -1, rows_bt)
    return rows_bt[:, :-1], targets_bt[:, 1:]


def batch_starts(step: int, n_tokens: int, config: Config, recipe: Recipe) -> ndarray:
    """Where in the text the rows of the batch after `step` updates begin."""
    row_b = step * recipe.batch_size + np.arange(recipe.batch_size)
    # Strides of the golden ratio, round and round, cover the text more evenly than dice do.
    first_share = default_rng([recipe.seed, _DATA]).random()
    share_b = (first_share + row_b * (math.sqrt(5) - 1) / 2) % 1
    return (share_b * (n_tokens - config.n_ctx)).astype("int64")


def _rows(config: Config, recipe: Recipe, tokens: Tokens, row_b: ndarray) -> Batch:
    """Some rows of one batch. They are numbered 0, 1, 2, ... over the whole run."""
    if callable(tokens):
        X_bt, Y_bt, *more = tokens(row_b)
        batch = _checked(config, X_bt), _checked(config, Y_bt, lowest=-1), *more
        require(np.shape(X_bt) == np.shape(Y_bt), "X and Y must have the same shape")
        for A in jax.tree.leaves(batch):
            require(np.shape(A)[:1] == row_b.shape, f"each array needs {len(row_b)} rows")
        return batch
    require(len(tokens) > config.n_ctx, f"training needs more than {config.n_ctx} tokens")
    step = row_b[0] // recipe.batch_size
    place_b = row_b % recipe.batch_size  # in a pod, each machine asks for only some of the batch
    return windows(config, tokens, batch_starts(step, len(tokens), config, recipe)[place_b])


def plain_call(
    config: Config,
    variables: Variables,
    batch: Batch,
    seed: int | None = None,
    loss_fn: LossFn | None = None,
    rows: int | None = None,  # take only this many
) -> Loss:
    """Call `loss` outside jit and grad, where pdb sees numbers. With a seed, fill `variables`."""
    batch = jax.tree.map(lambda A: jax.device_put(A[:rows]), batch)
    config = replace(config, remat=False)  # remat would turn the numbers into tracers
    return (loss_fn or loss)(VariableContext(config, variables, seed), *batch)


_editions: list[list] = [[]]  # this file's functions and constants, as they were after each change


def _notice_edits() -> None:
    """jit remembers what a function did. If a notebook has replaced one since, make it forget."""
    edition = []
    for name, value in [*globals().items(), *vars(Context).items(), *vars(VariableContext).items()]:
        if callable(value) or (name.isupper() and isinstance(value, int | float | str)):
            edition.append(value)
    if edition != _editions[-1]:
        _editions.append(edition)
        for value in edition:
            if hasattr(value, "clear_cache"):  # it is under jit
                value.clear_cache()


def _first_state(
    config: Config, recipe: Recipe, batch: Batch, mesh: Mesh, loss_fn: LossFn | None
) -> TrainState:
    """As in part one, a first call of the loss makes the variables."""
    rows = recipe.batch_size // recipe.accumulate  # a loss that compares rows may need all these
    if recipe.batch_size * config.n_ctx > 8192:  # so many tokens might not fit on one device
        rows //= mesh.size
    variables: Variables = {}
    plain_call(config, variables, batch, recipe.seed, loss_fn, rows)
    return init_state(variables)


def train(
    config: Config,
    recipe: Recipe,
    tokens: Tokens,
    mesh: Mesh | None = None,
    state: TrainState | None = None,
    loss: LossFn | None = None,
    may_cut: bool = False,
) -> Iterator[tuple]:
    """Train a new model, or go on from `state`. Yield the state and metrics after each update.
    A state is valid until you ask for the next, which overwrites it. `tpu_utils.to_host` copies.
    For a task of your own, `tokens` can be a function from row numbers to a Batch, and `loss` can
    replace the module's. It sees the whole batch, unless `recipe.accumulate` or `may_cut` allows
    a cut, and a trial finds that this changes nothing."""
    mesh = mesh or tpu_utils.make_mesh()
    pieces = mesh.size * recipe.accumulate
    require(recipe.batch_size % pieces == 0, f"batch_size must be a multiple of {pieces}")
    load = partial(_rows, config, recipe, _indexable(tokens))
    row_b = np.arange(recipe.batch_size)
    if loss:
        # `partial` makes a new function, so jit compiles it anew, and sees if a global has changed.
        loss = partial(loss)
    if state is None:
        state = _first_state(config, recipe, load(row_b), mesh, loss)
    state = tpu_utils.place(state, state_layout(state, recipe, mesh))
    _notice_edits()
    shortcuts = {}  # for each program that jit makes: one for each shape and edition
    previous = None
    for step in range(int(state.step), recipe.steps):
        batch = tpu_utils.shard_rows(load, step * recipe.batch_size + row_b, mesh)
        program = batch[0].shape, len(_editions)
        if program not in shortcuts:  # section 8 finds out which are right
            shortcuts[program] = try_shortcuts(state, batch, config, recipe, mesh, loss, may_cut)
        state, metrics = train_step(state, batch, config, recipe, mesh, loss, shortcuts[program])
        # That returned at once: the devices work on, while we make the next batch.
        jax.block_until_ready(previous)  # stay only one step ahead, or batches would pile up
        previous = metrics
        yield state, metrics


@partial(jax.jit, static_argnames="config")
def score(variables: Variables, X_bt: Array, Y_bt: Array, config: Config) -> Array:
    """The mean surprise. By itself, jit splits the work among devices as the rows are split."""
    return surprises(VariableContext(config, variables), X_bt, Y_bt).mean(where=Y_bt >= 0)


def rows_to_score(config: Config, mesh: Mesh) -> int:
    """How many rows `evaluate` takes at once. Their logits need much memory."""
    tokens_a_device = min(1024, 2**24 // config.n_vocab)
    return mesh.size * max(1, tokens_a_device // config.n_ctx)


def evaluate(
    config: Config,
    variables: Variables,
    corpus: Tokens,
    start: int = 0,
    stop: int | None = None,
    mesh: Mesh | None = None,
) -> float:
    """The mean surprise of corpus[start:stop], predicting each token but the first exactly once."""
    _notice_edits()
    mesh = mesh or tpu_utils.make_mesh()
    tokens = _indexable(corpus)[start:stop]
    require(len(tokens) > 1, "scoring needs at least 2 tokens")
    offsets_b = config.n_ctx * np.arange(rows_to_score(config, mesh))
    total = n_targets = 0.0
    for first in range(0, len(tokens) - 1, len(offsets_b) * config.n_ctx):
        X_bt, Y_bt = tpu_utils.shard_rows(partial(windows, config, tokens), first + offsets_b, mesh)
        count = int((Y_bt >= 0).sum())
        if count > 0:
            total += count * float(score(variables, X_bt, Y_bt, config))
            n_targets += count
    return total / n_targets


# ---- 7. Sampling --------------------------------------------------------------------------------
# With a cache of the earlier keys and values, we feed the model only the tokens that are new.


class _Shapes(VariableContext):
    """A context for finding out what the model asks for. It gives zeros, and takes notes."""

    def get_variable(self, name: str, shape: tuple, *_: Any, **__: Any) -> Array:
        self.variables[self.path + name] = jnp.zeros(shape)
        return self.variables[self.path + name]

    def remember(self, cache: Cache, name: str, new_bhtk: Array) -> Array:
        cache[_numbered(self.path + name, self.updated)] = new_bhtk[0]
        return new_bhtk


def variable_shapes(config: Config) -> dict[str, tuple]:
    """Every variable that the model asks for, without making any."""
    cx = _Shapes(config)
    X_bt = np.zeros((1, config.n_ctx), int)
    jax.eval_shape(partial(loss, cx), X_bt, X_bt)  # runs it on tracers, and computes nothing
    return {path: W.shape for path, W in cx.variables.items()}


@partial(jax.jit, static_argnames=("config", "slots"))
def empty_cache(config: Config, slots: int) -> Cache:
    """Room for `slots` tokens, shaped as the model asks. A growing cache would keep recompiling."""
    one_token: Cache = {}
    cx = _Shapes(replace(config, remat=False), cache=one_token)
    jax.eval_shape(partial(transformer, cx), np.zeros((1, 1), int))
    cache = {}
    for path, A_h1k in one_token.items():
        H, _, K = A_h1k.shape
        cache[path] = jnp.zeros((H, slots, K), A_h1k.dtype)
    return cache


@partial(jax.jit, static_argnames="config", donate_argnames="cache")
def decode_step(
    variables: Variables, cache: Cache | None, X_bt: Array, start: int, length: int, config: Config
) -> tuple:
    """Feed `length` tokens, then padding, from position `start`: the next logits_bv, and the cache.
    The padding does no harm: it lies in the masked future, until real tokens overwrite it."""

    def keep_last(path: str, X: Array) -> Array:
        """Only the last real token needs logits, so drop the others just before those are made."""
        if path == "final":
            return jax.lax.dynamic_slice_in_dim(X, length - 1, 1, axis=1)
        return X

    config = replace(config, remat=False)  # it is for gradients
    cx = VariableContext(config, variables, cache=cache, start=start, watch=keep_last)
    logits_b1v = transformer(cx, X_bt)  # one position, unless an edit has brought the others back
    return jnp.take(logits_b1v, length - 1, axis=1, mode="clip"), cache


def padded_length(length: int, config: Config) -> int:
    """Every new shape is compiled anew, so allow only a few: 1, 16, 32, 64, 128, 192 and so on."""
    step = 16 if length <= 32 else 64
    return 1 if length == 1 else min(step * math.ceil(length / step), config.n_ctx)


def _feed(
    config: Config, variables: Variables, cache: Cache | None, new_bt: ndarray, start: int
) -> tuple:
    """`decode_step`, for tokens that have no padding yet."""
    T = new_bt.shape[1]
    padded_bt = np.pad(new_bt, [(0, 0), (0, padded_length(T, config) - T)])
    return decode_step(variables, cache, padded_bt, start, T, config)


@partial(jax.jit, static_argnames="config")
def _plain_logits(variables: Variables, X_bt: Array, config: Config) -> Array:
    """With no shortcut at all. It is compiled anew for each length."""
    return transformer(VariableContext(config, variables), X_bt)


def _way_to_feed(
    config: Config, variables: Variables, prompt_t: ndarray, tokens: int, edits: dict | None
) -> tuple[Callable, Cache | None]:
    """`_feed` and an empty cache, unless section 8 finds that your model needs a slower way."""
    slots = padded_length(len(prompt_t) + tokens, config)
    cache = None  # without one, the whole window is fed again for each token
    if try_feeding(config, variables, prompt_t, slots, "cache"):
        cache = empty_cache(config, slots)

    def with_edits(cache: Cache | None, new_bt: ndarray, start: int) -> tuple:
        """A plain call is slower, but an edit then gets numbers, and no padding."""
        return activations(config, variables, new_bt, edits, cache, start)["logits"][:, -1], cache

    def with_no_padding(cache: None, window_bt: ndarray, start: int) -> tuple:
        return _plain_logits(variables, window_bt, config)[:, -1], None

    if edits:
        return with_edits, cache
    if cache or try_feeding(config, variables, prompt_t, slots, "padding"):
        return partial(_feed, config, variables), cache
    return with_no_padding, None


def candidates(logits_v: ndarray, top_k: int, top_p: float) -> ndarray:
    """The ids of the `top_k` likeliest tokens, and of those the fewest that add up to `top_p`."""
    ids = np.arange(len(logits_v))
    if 0 < top_k < len(ids):
        ids = np.argpartition(-logits_v, top_k)[:top_k]  # like argsort, without the sorting
    if top_p < 1:
        ids = ids[np.argsort(-logits_v[ids])]
        so_far = np.exp(logits_v[ids] - logits_v.max()).cumsum()  # a softmax, not yet divided
        ids = ids[: 1 + np.searchsorted(so_far / so_far[-1], top_p)]
    return ids


def _choose(
    logits_v: ndarray,
    rng: Generator,
    temperature: float,
    top_k: int,
    top_p: float,
    banned: Sequence[int],
) -> int:
    """Draw a token as `simplest_sample` does, but only from the `candidates`."""
    require(np.isfinite(logits_v).all(), "the model's logits are not finite: it is damaged")
    logits_v = logits_v.astype(np.float64)
    logits_v[list(banned)] = -np.inf
    if temperature == 0:
        return int(logits_v.argmax())
    logits_v = logits_v / temperature
    ids = candidates(logits_v, top_k, top_p)
    uniform = rng.random(len(logits_v))[ids]
    gumbel = -np.log(-np.log(1 - uniform))  # as `rng.gumbel` does, but only for these few
    return int(ids[np.argmax(logits_v[ids] + gumbel)])


def generate(
    config: Config,
    variables: Variables,
    prompt: Sequence[int],
    *,
    tokens: int = 200,  # how many to add, at most
    temperature: float = 0.8,  # 0 takes the likeliest token; 1 is the model's own probabilities
    top_k: int = 0,  # for these two, see `candidates`
    top_p: float = 1.0,
    seed: int = 0,
    end: int | None = None,  # this token stops us, or starts an empty text
    banned: Sequence[int] = (),  # these are never drawn
    samples: int | None = None,  # make several at once; sample i has the seed `seed + i`
    edits: dict | None = None,  # as in `activations`, of the tokens being fed
) -> Iterator:
    """Yield the tokens that follow `prompt`. With `samples`, yield lists, with None once ended."""
    _notice_edits()
    B = 1 if samples is None else samples
    require(temperature >= 0 and B > 0, "temperature must be at least 0, and samples at least 1")
    rngs = [default_rng([seed + b, _SAMPLE]) for b in range(B)]
    window_bt = _checked(config, [list(prompt) or [end]])[:, -config.n_ctx :]  # what the model sees
    feed, cache = _way_to_feed(config, jax.device_put(variables), window_bt[0], tokens, edits)
    start = 0  # how many of the window's tokens are in the cache
    has_ended_b = np.zeros(B, bool)
    for _ in range(tokens):
        logits_bv, cache = feed(cache, window_bt[:, start:], start)
        logits_bv = np.asarray(logits_bv)
        if len(window_bt) < B:  # the prompt was fed only once: give each sample a copy
            window_bt = window_bt.repeat(B, axis=0)
            logits_bv = logits_bv.repeat(B, axis=0)
            cache = jax.tree.map(lambda A: jnp.stack([A] * B), cache)

        how = temperature, top_k, top_p, banned
        chosen_b = [_choose(logits_bv[b], rngs[b], *how) for b in range(B)]
        has_ended_b |= np.equal(chosen_b, end)
        if has_ended_b.all():
            return
        going_b = [None if has_ended_b[b] else chosen_b[b] for b in range(B)]
        yield going_b if samples else chosen_b[0]

        start = window_bt.shape[1] if cache else 0
        window_bt = np.column_stack([window_bt, chosen_b])
        if window_bt.shape[1] > config.n_ctx:  # out of positions: begin again, from the later half
            window_bt = window_bt[:, -max(1, config.n_ctx // 2) :]
            start = 0


# ---- 8. Testing the fast way against the plain one ----------------------------------------------
# Each shortcut rests on something that is true of GPT-2, and that an edit of yours may end. So we
# run your own model both ways, and take the plain way if the numbers differ. The trials are in
# float32, since bfloat16's rounding would drown a small difference. The idea is all in
# `disagreement`. The functions after it pick inputs on which a wrong shortcut should show.


def disagreement(fast: Callable, plain: Callable, tolerance: float = 2e-5) -> str:
    """Call both, and say how the arrays of `fast` differ from those of `plain`, if they do.
    `tolerance` is relative. It should be about ten times what rounding does to the real GPT-2."""
    try:
        with jax.transfer_guard("allow"):  # a trial has to fetch its numbers
            expected = jax.tree.leaves(tpu_utils.to_host(plain()))
            found = jax.tree.leaves(tpu_utils.to_host(fast()))
        sizes = np.array([np.linalg.norm(A) for A in expected])
        errors = np.array([np.linalg.norm(A - B) for A, B in zip(found, expected, strict=True)])
    except BdbQuit:  # that is `q` in pdb
        raise
    except Exception as error:
        return f"raises {error!r:.200}"
    floor = sizes.max() / 100 + 1e-30  # an array that should be 0 holds nothing but rounding
    worst = np.max(errors / (sizes + floor))
    if not np.isfinite(worst):
        return "gives NaN"
    return "" if worst < tolerance else f"changes the result by {worst:.3%}"


_NOTES = {  # for each shortcut: what follows if it is off, and when it is right
    "blocked": "attention in blocks is off, since its trial {}. Training is right, but slower. "
    "For blocks, attention must treat each query by itself, never look ahead, count positions "
    "from cx.start, and take its rate of dropout from config.dropout",
    "cut": "shard_map is off, since cutting the batch {}. Training is right: the loss sees the "
    "whole batch, and jit shares out the work. But accumulate cannot be used to save memory. "
    "For a cut, `loss` and `gradient` must each be one mean, over targets or over rows",
    "cache": "the cache is off, since its trial {}. Sampling is right, but feeds the whole window "
    "for each token. For a cache, a position may depend only on earlier keys and values",
    "padding": "padding is off, since its trial {}. Sampling is right, but compiles for each "
    "length. For padding, no position may depend on what follows it, or on the length",
}


def _note(shortcut: str, why: str) -> None:
    print("note:", _NOTES[shortcut].format(why), file=sys.stderr)


def try_shortcuts(
    state: TrainState,
    batch: Batch,
    config: Config,
    recipe: Recipe,
    mesh: Mesh,
    loss_fn: LossFn | None = None,
    may_cut: bool = False,
) -> Shortcuts:
    """The shortcuts that are right for this model and loss, for batches of this shape."""
    shortcuts = Shortcuts(rounded=True)  # it only rounds, whatever the model, so it needs no trial
    wants_blocks = batch[0].shape[1] > 128
    wants_cut = recipe.accumulate > 1 or (mesh.size > 1 and (may_cut or loss_fn is None))
    if not (wants_blocks or wants_cut):
        return shortcuts
    value = _shape_of_loss(state.variables, batch, config, loss_fn)  # a bug of yours raises here
    why_not = partial(_gradient_trial, state, batch, config, recipe, mesh, loss_fn)

    if wants_blocks:
        is_long = batch[0].shape[1] > 256  # a short row has few scores, which are cheap to keep
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        in_blocks = shortcuts._replace(blocked=True, forgetful=is_long and on_cpu)
        if why := why_not(in_blocks):
            _note("blocked", why)
        else:
            shortcuts = in_blocks
    if not wants_cut:
        return shortcuts
    if recipe.accumulate > 1 and "count" in _as_metrics(value):  # you have asked for parts, so cut
        return shortcuts._replace(cut=True)
    by_targets = shortcuts._replace(cut=True)
    if not (why := why_not(by_targets)):
        return by_targets
    by_rows = shortcuts._replace(cut=True, by_rows=True)
    if not why_not(by_rows):
        return by_rows
    require(
        recipe.accumulate == 1,
        f"accumulate would cut the batch into parts, and here a cut {why}: set accumulate to 1, or "
        'if a mean over the parts is what you want, return {"loss": ..., "count": its weight}',
    )
    _note("cut", why)
    return shortcuts


def _shape_of_loss(
    variables: Variables, batch: Batch, config: Config, loss_fn: LossFn | None
) -> Loss:
    """Run the loss the plain way, on tracers."""

    def plain(variables: Variables, batch: Batch) -> Loss:
        key_b = jax.random.split(jax.random.key(0), len(batch[0]))
        return (loss_fn or loss)(VariableContext(config, variables, key_b=key_b), *batch)

    return jax.eval_shape(plain, variables, batch)


def _gradient_trial(
    state: TrainState,
    batch: Batch,
    config: Config,
    recipe: Recipe,
    mesh: Mesh,
    loss_fn: LossFn | None,
    fast: Shortcuts,
) -> str:
    """The `disagreement` of the step's own code, on one device, with `fast` and without."""
    rows, parts = _trial_rows(batch, mesh.size * recipe.accumulate, fast)
    state = _trial_state(state, recipe, mesh)
    config = replace(config, dtype="float32", dropout=0.0)  # blocks would draw other masks
    recipe = replace(recipe, accumulate=parts)
    mesh = tpu_utils.make_mesh([state.step.device])
    run = partial(_trial_gradients, state, rows, config, recipe, mesh, loss_fn)
    why = disagreement(partial(run, fast), partial(run, NO_SHORTCUTS))
    return tpu_utils.on_any_host(why)


@partial(jax.jit, static_argnames=_STATIC)
def _trial_gradients(
    state: TrainState,
    batch: Batch,
    config: Config,
    recipe: Recipe,
    mesh: Mesh,
    loss_fn: LossFn | None,
    shortcuts: Shortcuts,
) -> tuple:
    """A mean loss hides small differences, and its gradient shows them."""
    with jax.default_matmul_precision("highest"):  # in a kernel's backward pass too
        value, grads = loss_and_gradients(state, batch, config, recipe, mesh, loss_fn, shortcuts)
    B, T = batch[0].shape
    if B * T * config.n_layer * (config.n_embd + T) < 2**23:  # the activations take under 1 GB
        return value, grads
    # The last layers' gradient depends on all before them. It takes far less memory than the whole,
    # since jit drops what no result needs.
    last = f"h.{config.n_layer - 1}.", "ln_f."
    return value, [grads[path] for path in grads if path.startswith(last)]


def _trial_rows(batch: Batch, pieces: int, fast: Shortcuts) -> tuple[Batch, int]:
    """The batch's first rows, with up to 2,048 tokens, and into how many parts to cut them.
    A part is as large as the step's own pieces, or if two of those are too much, divides them:
    for pieces of 8 rows of 512 tokens, we take 4 rows in 2 parts."""
    B, T = batch[0].shape
    most_rows = max(2, 2048 // T)
    rows_a_piece = B // pieces
    rows_a_part = max(n for n in range(1, most_rows // 2 + 1) if rows_a_piece % n == 0)
    parts = min(B, most_rows) // rows_a_part
    X_bt, Y_bt, *more = jax.tree.map(lambda A: A[: parts * rows_a_part], tpu_utils.to_host(batch))

    # A later batch may have targets where this one has none. Without them, a wrong block would not
    # show, and with only one a row, nor would a mean over rows differ from one over targets.
    if not fast.cut or (Y_bt >= 0).sum(1).max() <= 1:
        Y_bt = np.where(Y_bt >= 0, Y_bt, X_bt)
    if fast.cut:  # it must weigh unequal parts rightly, so the poorest part loses half its targets
        poorest_bt = min(np.split(Y_bt, parts), key=lambda part_bt: (part_bt >= 0).sum())
        for Y_t in poorest_bt:  # these are views into Y_bt
            _, later = np.array_split(np.flatnonzero(Y_t >= 0), 2)
            Y_t[later] = -1
    return (X_bt, Y_bt, *more), parts


def _trial_state(state: TrainState, recipe: Recipe, mesh: Mesh) -> TrainState:
    """The state as one device has it. A variable that is all but 0 would hide what lies behind it,
    so noise takes its place."""
    whole = tpu_utils.shardings(state.variables, mesh)
    state = jax.device_put(state, state_layout(state, recipe, mesh)._replace(variables=whole))
    state = jax.tree.map(lambda A: A.addressable_data(0), state)  # this copies nothing
    rng = default_rng(0)
    for path, W in state.variables.items():
        if np.abs(np.asarray(W)).max() < 0.001:
            noise = 0.02 * rng.standard_normal(W.shape, np.float32)
            state.variables[path] = jax.device_put(noise, W.device)
    return state


_passed: dict[tuple, int] = {}  # for each trial of sampling, the weights that last passed it
_failed: set[tuple] = set()  # a shortcut that has failed stays off, so its note is shown once


def try_feeding(
    config: Config, variables: Variables, prompt_t: ndarray, slots: int, shortcut: str
) -> bool:
    """Does sampling get the plain logits with this shortcut, which is "cache" or "padding"?"""
    question = shortcut, config, len(_editions)
    if question in _failed:
        return False
    trial = question, slots, padded_length(len(prompt_t), config)  # the shapes that it compiles
    # Training changes every number, so each variable's first few tell these weights from others.
    weights = hash(tuple(np.asarray(W).flat[:4096].tobytes() for W in variables.values()))
    if _passed.get(trial) == weights:
        return True
    if why := _feeding_trial(config, variables, prompt_t, slots, shortcut == "cache"):
        _note(shortcut, why)
        _failed.add(question)
        return False
    _passed[trial] = weights
    return True


def _feeding_trial(
    config: Config, variables: Variables, prompt_t: ndarray, slots: int, is_cached: bool
) -> str:
    """Feed ever longer beginnings of a text, as sampling would. If the model is causal, their
    last logits are those that a plain call on the whole text has at the same positions."""
    T = max(1, slots - 1)  # an empty slot must do no harm
    marks = [*b"A.\n", config.n_vocab - 1]  # an edit may treat the end of a line or a text apart
    text = [*marks, *prompt_t, *default_rng(0).integers(config.n_vocab, size=T)]
    X_1t = np.array([text[:T]], "int32") % config.n_vocab
    _plain_logits.eval_shape(variables, X_1t, config)  # a bug of yours raises here
    config = replace(config, dtype="float32")
    # Two single tokens, the prompt, a window that begins again, and a step at the cache's far end.
    wanted = 1, 2, len(prompt_t), config.n_ctx // 2, T - 1, T
    lengths = sorted({length for length in wanted if 0 < length <= T})

    def fast() -> list[ndarray]:
        cache = empty_cache(config, slots) if is_cached else None
        found = []
        for before, length in itertools.pairwise([0, *lengths]):
            start = before if is_cached and length == before + 1 else 0  # one more, or all anew
            logits_1v, cache = _feed(config, variables, cache, X_1t[:, start:length], start)
            found.append(_centred(np.asarray(logits_1v)[0]))
        return found

    def plain() -> list[ndarray]:
        # Two tokens get a call of their own, which shows a model that depends on the length.
        logits_tv = np.array(_plain_logits(variables, X_1t, config))[0]
        logits_tv[:2] = np.asarray(_plain_logits(variables, X_1t[:, :2], config))[0]
        return [_centred(logits_tv[length - 1]) for length in lengths]

    return disagreement(fast, plain, tolerance=1e-4)


def _centred(logits_v: ndarray) -> ndarray:
    """Only the differences of logits matter. NaN is no shortcut's fault: `generate` refuses it."""
    finite_v = np.nan_to_num(logits_v)
    return finite_v - finite_v.mean()


# ---- 9. The whole job ---------------------------------------------------------------------------


def train_and_sample(path: str | Path) -> None:
    """Learn the bytes of a UTF-8 text, on all of this host's devices, and write some more.
    The command line runs this only without gpt2_extras. With them, it calls `train` from there."""
    text = Path(path).read_text("utf-8-sig")  # "-sig" drops a byte order mark, if there is one
    tokens = np.frombuffer(text.encode(), "uint8")
    split = len(tokens) * 9 // 10  # we validate on the last tenth, and never train on it
    config = Config(n_layer=1, n_ctx=48, init_std=0.09, dtype=tpu_utils.fast_dtype())
    devices = jax.device_count()
    batch_size = devices * math.ceil(16 / devices)  # 16, rounded up so that they can share it
    recipe = Recipe(steps=1150, batch_size=batch_size, lr=0.009, warmup=30, beta1=0.6)
    print(
        f"train_and_sample replaces some defaults, and has chosen\n{config}\n{recipe}\n"
        "pdb sees numbers in the first call of the model, and then tracers: for their numbers, "
        'write jax.debug.print("{}", X)'
    )
    for step, (state, metrics) in enumerate(train(config, recipe, tokens[:split]), 1):
        variables = state.variables
        if step % 100 == 0:  # looking at a number makes us wait for the devices, so do it seldom
            print(f"step {step:>5}  loss {metrics['loss']:.4f}", flush=True)
    print(f"val_loss {evaluate(config, variables, tokens[split:]):.4f}")
    sample = generate(config, tpu_utils.to_host(variables), b"\n", end=256)
    text = bytes(sample).decode(errors="replace")
    print("".join(c for c in text if c.isprintable() or c in "\n\t"))  # spare the terminal


def main(argv: Sequence[str] | None = None) -> None:
    """The lesson ends here. This is the door to gpt2_extras, and runs `train_and_sample` without
    them. We hand them our globals(), so that an edited copy of this file runs its own model."""
    words = sys.argv[1:] if argv is None else argv
    if tpu_utils.has_extras():
        from gpt2_extras import Lesson, cli

        return cli.main(Lesson(globals()), words)
    path, *more = words or [f"{Path(__file__).parent}/data/shakespeare.txt"]
    try:
        require(
            Path(path).is_file() and not more,
            "name one text file, or for more, copy the folder gpt2_extras here too",
        )
        train_and_sample(path)
    except (UserError, UnicodeError, OSError) as error:
        sys.exit(f"error: {path}: {error}")


# With gpt2_extras beside it, this module offers these names too. Python calls a module's
# __getattr__ for any name that it lacks, so they are imported only when someone asks.
__getattr__, __dir__ = tpu_utils.door(
    "Tokenizer END_OF_TEXT Corpus load_model load_tokenizer load_weights save_model say", globals()
)

if __name__ == "__main__":
    main()
