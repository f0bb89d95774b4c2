"""What a run is to do: presets, limits, and fitting a recipe to the devices and the text."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from jax.sharding import Mesh

from tpu_utils import require

from .. import Lesson
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_transformer import Config, Recipe

# Beside values for flags, a preset may hold the fields of `Fitting`.
PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(n_layer=1, n_head=4, n_embd=64, n_ctx=48, init_std=0.09, batch_size=16,
                  steps=1150, passes=20, lr=0.009, warmup=30, beta1=0.6, eval_every=0),
    "small": dict(n_layer=3, n_head=4, n_embd=64, n_ctx=64, init_std=0.1, batch_size=16,
                  steps=3200, passes=16, lr=0.006, warmup=300, beta1=0.8, log_every=250),
    "baby": dict(n_layer=6, n_head=6, n_embd=384, n_ctx=256, dropout=0.2, batch_size=64,
                 steps=2500, passes=40, lr=1e-3, warmup=100, eval_every=250),
    "gpt2": dict(n_layer=12, n_head=12, n_embd=768, n_ctx=1024, batch_size=64,
                 steps=40000, passes=20, lr=6e-4, warmup=1000, beta2=0.95),
    "fineweb": dict(n_layer=12, n_head=12, n_embd=768, n_ctx=1024, batch_size=512,
                    steps=18865, passes=1, lr=6e-4, warmup=700, beta2=0.95,
                    tokenizer="gpt2", micro_tokens=8192, eval_tokens=10_485_760),
    "finetune": dict(batch_size=1, steps=30, passes=3, lr=1e-4, warmup=3, log_every=5,
                     eval_tokens=2**13),
}  # fmt: skip

# The defaults of Config and Recipe as they were released, by which we know a user's edit.
_DEFAULTS = dict(n_vocab=257, n_ctx=64, n_embd=64, n_head=4, n_layer=2, dropout=0.0, init_std=0.02,
                 dtype="float32", remat=False, steps=1000, batch_size=32, lr=1e-3, warmup=40,
                 beta1=0.9, beta2=0.99, weight_decay=0.1, clip=1.0, accumulate=1, shard_adam=False,
                 seed=0)  # fmt: skip


def edited_defaults(lesson: Lesson) -> dict[str, Any]:
    """The defaults that have been changed in this lesson's Config and Recipe."""
    now = {field.name: field.default for field in (*fields(lesson.Config), *fields(lesson.Recipe))}
    return {name: now[name] for name, was in _DEFAULTS.items() if now.get(name, was) != was}


Encoding = Annotated[str, "of text files, if not UTF-8"]
Debug = Annotated[bool, "let pdb see real numbers, at every step"]


@dataclass(frozen=True)
class Options:
    """Where a run starts, what it writes and what it shows."""

    preset: Annotated[str, "quick, small (the default), baby, gpt2, fineweb, finetune"] = "small"
    init: Annotated[str, "MODEL to fine-tune"] = ""
    tokenizer: Annotated[str, "MODEL whose vocabulary to train with, instead of bytes"] = ""
    val: Annotated[tuple, "TEXT to validate on, instead of the last tenth; repeatable"] = ()
    encoding: Encoding = "utf-8"
    out: Annotated[str, "folder to save to and resume from; default: a new one in runs/"] = ""
    log_every: Annotated[int, "steps between lines of the log; 0 is only the last"] = 100
    eval_every: Annotated[int, "steps between validations"] = 1000
    eval_tokens: Annotated[int, "most tokens to validate on; 0 is all"] = 2**18
    save_every: Annotated[int, "steps between saves"] = 500
    debug: Debug = False
    profile: Annotated[str, "folder for a trace of a few steps"] = ""

    def __post_init__(self) -> None:
        require("://" not in self.out + self.profile, "a folder cannot be a URL: mount the bucket")


@dataclass(frozen=True)
class Fitting:
    """How far the settings may be fitted to the machine and the text."""

    fixed: frozenset[str] = frozenset()  # the names of those that must stay as they are
    passes: int = sys.maxsize  # over the text, at most: a short one would be learnt by heart
    micro_tokens: int = 0  # in an accelerator's micro-batch, at most; 0 is no limit


@dataclass(frozen=True)
class Plan:
    """A training command, as typed settings."""

    config: Config
    recipe: Recipe
    options: Options
    fitting: Fitting
    tokenizer: Tokenizer
    vocabulary: str  # the model that the tokenizer is from; none for bytes
    edits: dict[str, tuple[Any, str]]  # each edited default, and what may have overridden it

    @property
    def out(self) -> Path:
        return Path(self.options.out)


def _micro_rows(plan: Plan, platform: str) -> int:
    """The most rows that a micro-batch should have."""
    config = plan.config
    if platform == "cpu":  # it is fastest when their activations take no more than about 30 MB
        return 200_000 // (config.n_ctx * config.n_embd * config.n_layer)
    return (plan.fitting.micro_tokens or sys.maxsize) // config.n_ctx


def fit(plan: Plan, mesh: Mesh, dtype: str, n_train: int = sys.maxsize) -> Plan:
    """The plan for these devices, whose faster dtype is `dtype`, and `n_train` tokens of text."""
    config, recipe, fixed = plan.config, plan.recipe, plan.fitting.fixed
    if "dtype" not in fixed:
        config = replace(config, dtype=dtype)

    unit = mesh.size * recipe.accumulate
    size = math.ceil(recipe.batch_size / unit) * unit
    problem = f"--batch-size must be a multiple of {mesh.size} devices x {recipe.accumulate}"
    advice = f"(--accumulate), such as {size - unit or 2 * unit} or {size}"
    require("batch_size" not in fixed or size == recipe.batch_size, f"{problem} {advice}")
    recipe = replace(recipe, batch_size=size)

    if "steps" not in fixed:
        enough = plan.fitting.passes * n_train // (size * config.n_ctx)
        recipe = replace(recipe, steps=min(recipe.steps, max(enough, 20)))
    if "warmup" not in fixed:
        recipe = replace(recipe, warmup=min(recipe.warmup, recipe.steps // 4))
    if "accumulate" not in fixed:
        rows = size // mesh.size
        most = min(rows, max(_micro_rows(plan, mesh.devices[0].platform), 1))
        micro = next(n for n in range(most, 0, -1) if rows % n == 0)
        recipe = replace(recipe, accumulate=rows // micro)
    return replace(plan, config=config, recipe=recipe)


def _count_weights(config: Config) -> int:
    return config.n_embd * (12 * config.n_layer * config.n_embd + config.n_vocab + config.n_ctx)


def require_within_limits(config: Config, recipe: Recipe) -> None:
    """Each limit is several times what any GPT-2 needs. Past them lie hours of waiting."""
    weights = _count_weights(config)
    model = f"its {weights:,} weights would need {16 * weights / 1e9:,.0f} GB to train"
    require(config.n_layer <= 1024, f"--n-layer must be at most 1,024: {model}")
    require(config.n_ctx <= 2**16, f"--n-ctx must be at most 65,536, not {config.n_ctx:,}")
    too_large = "lower --n-embd or --n-layer"
    require(weights <= 2 * 10**10, f"the limit is 20 billion weights, and {model}: {too_large}")
    tokens = max(recipe.batch_size, recipe.accumulate) * config.n_ctx
    batch = f"{tokens:,} would need {8 * tokens / 1e9:,.1f} GB for their ids alone"
    remedy = "lower --batch-size or --accumulate"
    require(tokens <= 2**26, f"the limit is {2**26:,} tokens a step, and {batch}: {remedy}")


def require_host_memory(config: Config) -> None:
    """A save holds the weights and Adam's state in the host's memory."""
    if sys.platform != "win32":
        needed = 12 * _count_weights(config)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        problem = f"the model and Adam's state need {needed / 1e9:,.0f} GB of memory"
        remedy = "lower --n-embd or --n-layer, or take a smaller model"
        require(needed <= memory, f"{problem}, and this machine has {memory / 1e9:,.0f}: {remedy}")
