"""What a run shows: its plan, its progress and how it went."""

import math
import re
from datetime import timedelta

import jax
import numpy as np
from jax.sharding import Mesh

from ..system import chips
from ..system.console import drop_output, say
from ..text.examples import TO_FIT
from .settings import Plan
from .writer import Entry

_OUR_NUMBERS = "loss|grad_norm|lr|tokens_per_second|val_.*"
_CLEARLY = 0.02  # nats: more than val_loss wavers late in a run


def say_model(plan: Plan, mesh: Mesh, shapes: dict[str, tuple], file: str) -> None:
    config, kind = plan.config, mesh.devices[0].device_kind
    say(f"devices: {mesh.size} x {kind} ({jax.default_backend()}), {config.dtype}")
    for path, shape in shapes.items():
        if not re.match(r"h\.[1-9]", path):
            say(f"  {path:<24}{shape!s:<14}{math.prod(shape):>12,}")
    total = f"total, with {config.n_layer} blocks like h.0" if config.n_layer > 1 else "total"
    say(f"  {total:<38}{sum(map(math.prod, shapes.values())):>12,}")
    settings = vars(config) | vars(plan.recipe)
    for name, (default, origin) in plan.edits.items():  # is each edited default what runs?
        if settings[name] == default:
            say(f"{name} is {default}, the default that was changed in {file}")
        else:
            cause = "the number of devices" if origin == "an edit" else origin
            say(f"{name} is {settings[name]}: {cause} overrides the default of {default} in {file}")
    say(f"tokens: the ids of {plan.vocabulary}" if plan.vocabulary else "tokens: bytes")


def say_schedule(wish: Plan, plan: Plan, step: int) -> None:
    """`wish` is the plan before it was fitted."""
    verb = f"resuming at step {step} of" if step else "training for"
    size = f"{plan.recipe.steps} steps of {plan.recipe.batch_size} x {plan.width}"
    size += " tokens at most" if plan.options.template else ""
    cut = f" (not {wish.recipe.steps}: the text is short)"
    say(f"{verb} {size}{cut if plan.recipe.steps < wish.recipe.steps else ''}")
    counted = "an example's tokens, but no padding" if plan.options.template else "every token"
    say(f"speeds count {counted}, with a target or without")
    if plan.config.n_ctx > wish.config.n_ctx:
        say(f"the context is {plan.config.n_ctx} tokens, to fit the examples")
    if plan.fitting.each_once and not plan.options.template:
        say("batches are whole windows, each read once a pass, in place of batch_starts")


def answers(entry: Entry) -> str:
    """How many answers were right, and all that is needed to judge that."""
    right, n = entry["val_right"], entry["val_examples"]
    text = f"{right:.2%} of answers wholly right  ({round(right * n):,} of {n:,} examples"
    text += f"; always giving the commonest answer gets {entry['val_commonest']:.2%}"
    if entry["val_unended"]:
        text += f"; {right + entry['val_unended']:.2%} are right apart from their end-of-text"
    if entry["left_out"]:
        text += f"; {entry['left_out']:,} were too long, and left out: {TO_FIT}"
    return f"{text})"


def validation(entry: Entry) -> str:
    right = f"  {answers(entry)}" if "val_right" in entry else ""
    return f"val_loss {entry['val_loss']:.4f}{right}"


def say_step(entry: Entry, plan: Plan, mesh: Mesh, tokens_a_step: float, is_first: bool) -> None:
    step, speed = entry["step"], entry["tokens_per_second"]
    line = f"step {step:>5}  loss {entry['loss']:.4f}"
    for name, value in entry.items():  # what an edited lesson has added
        if isinstance(value, float) and not re.fullmatch(_OUR_NUMBERS, name):
            line += f"  {name} {value:.4f}"
    if not is_first:  # that one's time is mostly compiling, and would mislead
        tokens_left = (plan.recipe.steps - step) * tokens_a_step
        line += f"  {speed:>9,.0f} tokens/s  {timedelta(seconds=round(tokens_left / speed))} left"
        peak = mesh.size * chips.PEAK_FLOPS.get(mesh.devices[0].device_kind, math.inf)
        if (share := speed * chips.flops_per_token(plan.config) / peak) >= 0.01:
            line += f"  {share:.0%} of peak"  # a tiny model only waits for Python
    if "val_loss" in entry:
        line += f"  {validation(entry)}"
    try:
        say(line)
    except OSError:  # Ctrl-C has ended a `| tee`, or ssh has dropped, and we have yet to save
        drop_output()


def say_curves(curves: dict[str, dict[int, float]], height: int = 8) -> None:
    """Each curve is a loss by step, and is drawn with its name, which is one character."""
    steps = [step for curve in curves.values() for step in curve]
    columns = np.linspace(min(steps), max(steps), 60)
    drawn = {}  # the columns that a curve spans, and its losses there
    for mark, curve in curves.items():
        first, last = np.abs(columns[:, None] - [min(curve), max(curve)]).argmin(0)
        at = np.arange(first, last + 1)
        drawn[mark] = at, np.interp(columns[at], list(curve), list(curve.values()))
    losses = np.concatenate([losses for _, losses in drawn.values()])
    levels, plot = np.linspace(losses.max(), losses.min(), height), np.full((height, 60), " ")
    for mark, (at, losses) in drawn.items():
        rows = np.abs(losses - levels[:, None]).argmin(0)
        plot[rows, at] = np.where(plot[rows, at] == " ", mark, "*")
    for level, row in zip(levels, plot, strict=True):
        say(f"{level:6.2f} |{''.join(row)}".rstrip())
    say(f"  step  {columns[0]:<10.0f}{columns[-1]:>50.0f}")


def say_if_overfitted(val_losses: dict[int, float]) -> None:
    """`val_losses` are by step."""
    best = min(val_losses, key=val_losses.__getitem__, default=None)
    if best is None or val_losses[best] > val_losses[max(val_losses)] - _CLEARLY:
        return
    remedy = f"--steps {best}, some --dropout or more text" if best else "a lower --lr"
    lowest, last = val_losses[best], val_losses[max(val_losses)]
    say(f"val_loss was lower at step {best}: {lowest:.4f}, against {last:.4f} in the saved model")
    say(f"it has probably overfitted: train again, into another --out, with {remedy}")
