"""Does it work on this machine's devices, and how fast? It needs only jax and numpy.

    python checks/hardware.py [CHECK ...]

Each line has a figure and its limit, and the status is 1 if any fails. With LESSON=mine in the
environment, it tests mine.py. Nothing is sent anywhere.
"""

import argparse
import ast
import importlib
import io
import math
import os
import platform
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [os.getcwd(), str(ROOT)]

import jax
import numpy as np
from timed_gpt2 import pieces_a_second

import tpu_utils
from gpt2_extras.run.presets import PRESETS
from gpt2_extras.run.writer import read_log
from gpt2_extras.system import chips

# What a CPU gives. CI holds both figures against a run.
EMULATED_ERROR = 0.01  # of logits in bfloat16, with XLA_FLAGS=--xla_allow_excess_precision=false
QUICK_LOSS = 1.77
_ESTIMATED = {"TPU v3": "v3-8", "TPU v5 lite": "v5e-8"}  # the VMs in docs/tpu.md, of 8 devices each


class Finding(NamedTuple):
    what: str
    figure: str
    limit: str = "none"
    passes: bool = True


def _at_most(what: str, figure: float, limit: float, why: str = "") -> Finding:
    return Finding(what, f"{figure:.2g}", f"at most {limit:.2g}{why}", bool(figure <= limit))


def _error(found: Any, expected: Any) -> float:
    """Relative, and of the array that is furthest off."""
    errors = jax.tree.map(lambda A, B: np.linalg.norm(A - B) / np.linalg.norm(B), found, expected)
    return float(np.max(jax.tree.leaves(errors)))


def _numpy_gpt2() -> Callable:
    """The tests' own. Importing their file would need pytest, and would choose the CPU."""
    tree = ast.parse((ROOT / "test_transformer.py").read_text("utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", "") == "numpy_gpt2"]
    names: dict[str, Any] = {"np": np}
    exec(compile(tree, "test_transformer.py", "exec"), names)
    return names["numpy_gpt2"]


def _small_model(jt: Any, n_ctx: int) -> tuple:
    """With heads as wide as GPT-2's, and no weight that is 0 or 1."""
    config, rng = jt.Config(n_ctx=n_ctx, n_embd=128, n_head=2, n_layer=2), np.random.default_rng(0)
    variables = {
        path: ("ln_" in path and "weight" in path) + 0.1 * rng.standard_normal(shape, np.float32)
        for path, shape in jt.variable_shapes(config).items()
    }
    return config, variables


def _ids(*shape: int, n_vocab: int = 257) -> np.ndarray:
    return np.random.default_rng(1).integers(n_vocab, size=shape, dtype=np.int32)


def _plain_logits(jt: Any, config: Any, variables: Any, ids_t: np.ndarray) -> np.ndarray:
    forward = jax.jit(lambda W, X_bt: jt.transformer(jt.Context(config, W), X_bt))
    return np.asarray(forward(variables, ids_t[None]))[0]


def logits(jt: Any) -> Iterator[Finding]:
    """Against a GPT-2 in NumPy's float64."""
    config, variables = _small_model(jt, 128)
    expected_tv = _numpy_gpt2()(variables, config, _ids(128))
    expected_tv -= expected_tv.mean(-1, keepdims=True)  # a softmax ignores that
    for dtype, limit, why in [
        ("float32", 1e-4, ""),
        ("bfloat16", 3 * EMULATED_ERROR, ", three times that of a CPU's emulation"),
    ]:
        found_tv = _plain_logits(jt, replace(config, dtype=dtype), variables, _ids(128))
        error = _error(found_tv - found_tv.mean(-1, keepdims=True), expected_tv)
        yield _at_most(f"error of logits in {dtype}", error, limit, why)


def gradients(jt: Any) -> Iterator[Finding]:
    """The step on all devices, against a plain call on one. The rows differ in their targets."""
    config, variables = _small_model(jt, 256)
    B = 2 * jax.device_count()
    ids_bt = _ids(B, 257)
    Y_bt = np.where(np.arange(256) < np.linspace(20, 256, B)[:, None], ids_bt[:, 1:], -1)
    batch = ids_bt[:, :-1], Y_bt
    plain = jax.jit(lambda W, *batch: jt.gradient(jt.Context(config, W), *batch))
    expected = jax.device_get(plain(variables, *batch))

    def rows(row_b: np.ndarray) -> tuple:
        return batch[0][row_b], batch[1][row_b]

    ways: dict[str, dict] = {
        "all devices": {},
        "accumulation": {"accumulate": 2},
        "--shard-adam": {"shard_adam": True},
    }
    for what, more in ways.items():
        # With these settings, Adam's running mean is the raw gradient.
        recipe = jt.Recipe(batch_size=B, beta1=0.0, clip=math.inf, **more)
        state, metrics = next(jt.train(config, recipe, rows, state=jt.init_state(variables)))
        error = _error(tpu_utils.to_host((metrics["loss"], state.mean)), expected)
        yield _at_most(f"error of loss and gradient, with {what}", error, 1e-4)


def shortcuts(jt: Any) -> Iterator[Finding]:
    """At a context of 1,024, all stay on, and the cache changes no sample."""
    config, variables = _small_model(jt, 1024)
    mesh, B, prompt = tpu_utils.make_mesh(), 2 * jax.device_count(), _ids(1000)
    fast = replace(config, dtype=tpu_utils.fast_dtype())
    state, batch = tpu_utils.replicate(jt.init_state(variables), mesh), (_ids(B, 1024),) * 2
    taken = jt.try_shortcuts(state, batch, fast, jt.Recipe(batch_size=B, accumulate=2), mesh)
    has_cache = jt.try_feeding(fast, variables, prompt, 1024, "cache")
    are_on = {"blocks": taken.blocked, "cut": taken.cut, "cache": has_cache}
    off = ", ".join(name for name, is_on in are_on.items() if not is_on)
    yield Finding("shortcuts that are off", off or "none", "none may be", not off)

    sample = list(jt.generate(config, variables, prompt, tokens=24, temperature=0))
    logits_tv = _plain_logits(jt, config, variables, np.append(prompt, sample))[999:-1]
    gap = np.max(logits_tv.max(-1) - logits_tv[np.arange(24), sample])  # rounding may tip a tie
    yield _at_most("logit by which a cached token trails the plain one", gap, 1e-3)


def training(jt: Any) -> Iterator[Finding]:
    """The command line's preset `quick`, and then one more step that changes nothing."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        command = [str(ROOT / "data/shakespeare.txt"), "--out", folder]
        jt.main([*command, "--preset", "quick"])
        steps = PRESETS["quick"]["steps"] + 1
        jt.main([*command, "--steps", str(steps), "--lr", "1e-9"])
        own = [entry["val_loss"] for entry in read_log(Path(folder), steps) if "val_loss" in entry]
    before, after = max(tpu_utils.from_all_hosts(own), key=len)
    slack = 0.05 if 16 % jax.device_count() == 0 else 0.15  # or its batch of 16 is rounded up
    limit = f"within {slack} of a CPU's {QUICK_LOSS}"
    yield Finding("val_loss of quick", f"{before:.3f}", limit, abs(before - QUICK_LOSS) <= slack)
    yield _at_most("change of val_loss by saving and resuming", abs(after - before), 1e-3)


def estimated_hours(kind: str, devices: int) -> str:
    """What docs/tpu.md expects of FineWeb, on so many devices of this kind."""
    page = (ROOT / "docs/tpu.md").read_text("utf-8")
    if row := re.search(rf"(?m)^\| {_ESTIMATED.get(kind)} \|.* ([\d.]+) \|$", page):
        return f"{float(row[1]) * 8 / devices:.1f}"
    return "none for this device"


def _product(device: Any, dtype: str) -> float:
    """FLOP/s."""
    n = 1024 if device.platform == "cpu" else 8192
    A = jax.device_put(np.ones((n, n), "f") / n, device).astype(dtype)
    ten = jax.jit(lambda A: jax.lax.fori_loop(0, 10, lambda _, B: A @ B, A))
    return 10 * 2 * n**3 * pieces_a_second(ten(A).block_until_ready() for _ in range(7))


def speed(jt: Any, rows: int | None = None) -> Iterator[Finding]:
    """A large product, and then steady training on made-up tokens."""
    device, dtype, devices = jax.local_devices()[0], tpu_utils.fast_dtype(), jax.device_count()
    peak, flops = chips.PEAK_FLOPS.get(device.device_kind, 0), _product(device, dtype)
    limit = f"at least {0.3 * peak / 1e12:.0f}, which is 30% of its peak" if peak else "none"
    what = f"TFLOP/s of a large product in {dtype}, on one device"
    yield Finding(what, f"{flops / 1e12:.3g}", limit, flops >= 0.3 * peak)

    is_gpt2 = rows or device.platform != "cpu"
    config = jt.Config(n_vocab=50257, n_ctx=1024, n_embd=768, n_head=12, n_layer=12, dtype=dtype)
    if not is_gpt2:
        config = replace(config, n_vocab=2048, n_embd=128, n_head=2, n_layer=2)
    recipe = jt.Recipe(steps=12, batch_size=devices * (rows or (8 if is_gpt2 else 1)))
    updates = jt.train(config, recipe, _ids(10**6, n_vocab=config.n_vocab))
    steps = pieces_a_second(jax.block_until_ready(metrics) for _, metrics in updates)
    tokens = steps * recipe.batch_size * config.n_ctx
    model = "GPT-2 124M" if is_gpt2 else "a small model"
    yield Finding(
        f"tokens/s in training {model}, at a batch of {recipe.batch_size}", f"{tokens:,.0f}"
    )
    n_chips = jax.process_count() if device.platform == "cpu" else devices  # it took every core
    share = tokens * chips.flops_per_token(config) / (n_chips * (peak or flops))
    yield Finding(f"utilisation, of the {'peak' if peak else 'product'}'s speed", f"{share:.0%}")
    if most := (device.memory_stats() or {}).get("peak_bytes_in_use"):
        yield Finding("GiB of a device's memory, at most", f"{most / 2**30:.1f}")
    if is_gpt2:
        fineweb = math.prod(PRESETS["fineweb"][name] for name in ("steps", "batch_size", "n_ctx"))
        estimate = estimated_hours(device.device_kind, devices)
        yield Finding(f"hours for FineWeb (estimate: {estimate})", f"{fineweb / tokens / 3600:.1f}")


def _findings(name: str, check: Callable, jt: Any) -> Iterator[Finding]:
    try:
        yield from check(jt)
    except (Exception, SystemExit) as error:  # the other checks may still tell something
        traceback.print_exc()
        yield Finding(name, f"{error!r:.200}", "no error", passes=False)


def _say_report(jt: Any, findings: list[Finding]) -> None:
    names = {str(package.metadata["Name"]): package.version for package in distributions()}
    versions = [f"{n} {v}" for n, v in sorted(names.items()) if re.match("jax|libtpu|numpy$", n)]
    device, failed = jax.devices()[0], [found.what for found in findings if not found.passes]
    lines = [
        "\nTo paste into a report:",
        f"{jax.device_count()} x {device.device_kind}, on {jax.process_count()} host(s); "
        f"Python {platform.python_version()}, {', '.join(versions)}; {Path(jt.__file__).name}",
        f"failed: {'; '.join(failed) or 'none'}",
        *(f"{found.what}: {found.figure}" for found in findings if found.limit == "none"),
    ]
    tpu_utils.say("\n".join(lines))


def main(jt: Any, words: list[str]) -> bool:
    """Do all pass?"""
    checks: dict[str, Callable] = {
        check.__name__: check for check in (logits, gradients, shortcuts, training, speed)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(checks)}")
    parser.add_argument("--rows", type=int, help="of GPT-2 124M for each device; default: 8")
    flags = parser.parse_args(words)
    if set(flags.checks) - set(checks) or (flags.rows is not None and flags.rows < 1):
        parser.error(f"the checks are {', '.join(checks)}, and --rows must be above 0")
    checks["speed"] = partial(speed, rows=flags.rows)
    try:
        tpu_utils.initialize()
    except tpu_utils.UserError as error:
        sys.exit(f"error: {error}")
    tpu_utils.use_cpu_cores(1 if flags.rows else 16)  # each would hold a GPT-2 of its own
    tpu_utils.say(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    findings = []
    for name in flags.checks or checks:
        for found in _findings(name, checks[name], jt):
            word = "FAIL" if not found.passes else "" if found.limit == "none" else "ok"
            limit = f"  ({found.limit})" if word else ""
            tpu_utils.say(f"{word:<5}{found.what}: {found.figure}{limit}")
            findings.append(found)
    _say_report(jt, findings)
    return all(found.passes for found in findings)


if __name__ == "__main__":
    lesson = importlib.import_module(os.getenv("LESSON", "jax_transformer"))
    sys.exit(0 if main(lesson, sys.argv[1:]) else 1)
