"""What stage 6 ends with. All that begins with `mine.` is yours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

import jax_transformer as jt
from jax_transformer import Config, Context, Variables

GPT2 = Config(n_vocab=50257, n_ctx=1024, n_embd=768, n_head=12, n_layer=12)


def speak(mine: Any) -> None:
    """OpenAI's weights, through your kernel. They are downloaded once, and take 550 MB."""

    class WithYourKernel(Context):
        def attend(self, attention: Callable, Q: Array, K: Array, V: Array) -> Array:
            return mine.flash_kernel(Q, K, V, 8, True)

    config, variables, tokenizer = jt.load_model("gpt2")
    variables = jax.device_put(variables)
    forward = jax.jit(lambda W, X_bt: jt.transformer(WithYourKernel(config, W), X_bt))
    ids = tokenizer.encode("Alan Turing theorized that computers would one day become")
    for _ in range(8):
        padded = ids + [0] * (24 - len(ids))  # the padding lies ahead, so your mask hides it
        ids.append(int(forward(variables, np.array([padded]))[0, len(ids) - 1].argmax()))
    print("GPT-2, through your kernel:", tokenizer.decode(ids), sep="\n", flush=True)


def memory(mine: Any) -> None:
    """Nothing runs here: we only compile, and ask how much scratch memory the program needs."""
    ways = partial(jt.attention, Context(GPT2)), lambda *QKV: mine.flash_attention(*QKV, 256)
    print("\nMB for the attention of one row of GPT-2, by the CPU's compiler")
    print("context   plain   flash")
    for T in 1024, 2048, 4096, 8192:
        Q = jax.ShapeDtypeStruct((1, GPT2.n_head, T, 64), np.float32)
        plans: list[Any] = [jax.jit(way).lower(Q, Q, Q).compile().memory_analysis() for way in ways]
        print(f"{T:>7}", *(f"{plan.temp_size_in_bytes / 1e6:>7.0f}" for plan in plans), flush=True)
    print("The saving needs fori_loop or scan: a compiler may run a Python loop's turns together.")


def shared_work(mine: Any) -> None:
    """Train one MLP of GPT-2's width to give back its input's sign, on one device and on eight."""
    rng = np.random.default_rng(0)
    D, F = GPT2.n_embd, 4 * GPT2.n_embd
    shapes = {"up": (D, F), "down": (F, D), "bias": (D,)}
    start = {name: rng.normal(0, 0.02, shape).astype("f") for name, shape in shapes.items()}
    X_btd = rng.normal(size=(8, 16, D)).astype("f")
    by_model, by_data = Mesh(jax.devices(), "model"), Mesh(jax.devices(), "data")

    def plain_loss(W: Variables, X_btd: Array, Y_btd: Array) -> Array:
        result_btd = jt.gelu(X_btd @ W["up"]) @ W["down"] + W["bias"]
        return ((result_btd - Y_btd) ** 2).mean()

    def parallel_loss(W: Variables, X_btd: Array, Y_btd: Array) -> Array:
        result_btd = mine.parallel_mlp(X_btd, W["up"], W["down"], W["bias"], by_model)
        return ((result_btd - Y_btd) ** 2).mean()

    ways = {
        "one device": jax.value_and_grad(plain_loss),
        "your tensor parallelism": jax.value_and_grad(parallel_loss),
        "your FSDP": lambda *args: mine.fsdp_gradient(*args, plain_loss, by_data),
    }
    print("\nAn MLP's first four losses, and one device's share of the gradient of `up`")
    for title, way in ways.items():
        gradient, W, losses = jax.jit(way), start, []
        for _ in range(4):
            loss, grads = gradient(W, X_btd, np.sign(X_btd))
            W = {name: np.asarray(W[name] - 2 * grads[name]) for name in W}
            losses.append(f"{loss:.4f}")
        share = grads["up"].addressable_shards[0].data.shape
        print(f"{title:>23}", *losses, f" {share} of {(D, F)}", flush=True)


def estimate(mine: Any) -> None:
    print("\nA v3-8 is four older chips, each with 123 TFLOP/s and 900 GB/s, shared by two cores.")
    core, rows = mine.Chip(flops=123e12 / 2, bandwidth=900e9 / 2), 8
    seconds = partial(mine.product_seconds, chip=core)
    T, D, K = GPT2.n_ctx, GPT2.n_embd, GPT2.n_embd // GPT2.n_head
    tokens = rows * T
    dense = sum(seconds(tokens, i * D, o * D) for i, o in [(1, 3), (1, 1), (1, 4), (4, 1)])
    heads = rows * GPT2.n_head * (seconds(T, K, T) + seconds(T, T, K))
    forward = GPT2.n_layer * (dense + heads) + seconds(tokens, D, GPT2.n_vocab)
    flops, size = mine.step_flops(GPT2, rows), mine.step_bytes(GPT2, rows)
    print(
        f"For {rows} rows of GPT-2, a core is given {size / 1e9:.1f} GB and does {flops:.0e} FLOPs."
    )
    print("Tokens a second in training, on all eight cores:")
    for rate, source in [
        (8 * tokens * core.flops / flops, "your estimate, if the matrix units never waited"),
        (8 * tokens / (3 * forward), "your estimate, with each product on the roofline"),
        (290_000, "as github.com/windmaple/LLM_from_scratch.JAX reports, for its own code"),
    ]:
        print(f"{round(rate, -3):>9,.0f}  {source}")
    print("Both estimates leave out the softmax, the norms, Adam and the links.")


def chip(mine: Any) -> None:
    speak(mine)
    memory(mine)
    shared_work(mine)
    estimate(mine)


ENDINGS = {6: chip}
