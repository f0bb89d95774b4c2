"""Fitting a plan to the devices and the text."""

import math
import os
import sys
from dataclasses import replace

from jax.sharding import Mesh

from tpu_utils import require

from .. import Config
from ..system.chips import count_weights
from .settings import Plan


def _micro_rows(plan: Plan, platform: str) -> int:
    """The most rows that a micro-batch should have."""
    if platform != "cpu":
        return (plan.fitting.micro_tokens or sys.maxsize) // plan.width
    tokens = 200_000 // (plan.config.n_embd * plan.config.n_layer)  # 30 MB is the fastest
    if plan.options.template:  # but most rows are far shorter than the longest
        tokens = max(tokens, 2560)
    return tokens // plan.width


def fit(plan: Plan, mesh: Mesh, dtype: str, n_train: int = sys.maxsize, width: int = 0) -> Plan:
    """The plan for these devices, whose faster dtype is `dtype`.

    One pass over the text has `n_train` tokens, in rows of up to `width`, or else of the context.
    """
    plan = replace(plan, width=width or plan.config.n_ctx)
    config, recipe, fixed = plan.config, plan.recipe, plan.fitting.fixed
    if plan.width > config.n_ctx:
        config = replace(config, n_ctx=64 * math.ceil(plan.width / 64))
    if "dtype" not in fixed:
        config = replace(config, dtype=dtype)

    unit = mesh.size * recipe.accumulate
    size = math.ceil(recipe.batch_size / unit) * unit
    problem = f"--batch-size must be a multiple of {mesh.size} devices x {recipe.accumulate}"
    advice = f"(--accumulate), such as {size - unit or 2 * unit} or {size}"
    require("batch_size" not in fixed or size == recipe.batch_size, f"{problem} {advice}")
    recipe = replace(recipe, batch_size=size)

    if "steps" not in fixed:
        enough = plan.fitting.passes * n_train // (size * plan.width)
        recipe = replace(recipe, steps=min(recipe.steps, max(enough, 20)))
    if "warmup" not in fixed:
        recipe = replace(recipe, warmup=min(recipe.warmup, recipe.steps // 4))
    if "accumulate" not in fixed:
        rows = size // mesh.size
        most = min(rows, max(_micro_rows(plan, mesh.devices[0].platform), 1))
        micro = next(n for n in range(most, 0, -1) if rows % n == 0)
        recipe = replace(recipe, accumulate=rows // micro)
    return replace(plan, config=config, recipe=recipe)


def require_host_memory(config: Config) -> None:
    """A save holds the weights and Adam's state in the host's memory."""
    if sys.platform != "win32":
        needed = 12 * count_weights(config)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        problem = f"the model and Adam's state need {needed / 1e9:,.0f} GB of memory"
        remedy = "lower --n-embd or --n-layer, or take a smaller model"
        require(needed <= memory, f"{problem}, and this machine has {memory / 1e9:,.0f}: {remedy}")
