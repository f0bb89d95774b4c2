"""`train`: make a plan, get to the starting line, run, and say how it went."""

import os
import shlex
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import tpu_utils
from tpu_utils import UserError, require

from .. import Lesson
from ..run import loop, report, start
from ..run.settings import Flags, Plan, make_plan
from ..system import debugger, hosts
from ..system.console import say, say_sampled
from .sample import Sampling, continue_text


def _bundled_text(lesson: Lesson) -> str:
    """Beside the lesson, or else beside us. data/ is installed as jax_transformer_data/."""
    homes = lesson.file.parent, Path(__file__).parents[2]
    folders = [home / name for home in homes for name in ("data", "jax_transformer_data")]
    found = [path for folder in folders if (path := folder / "shakespeare.txt").exists()]
    require(found, f"there is no {folders[0] / 'shakespeare.txt'}: name a text to train on")
    return os.path.relpath(found[0]) if found[0].is_relative_to(Path.cwd()) else str(found[0])


def _conclude(lesson: Lesson, plan: Plan, outcome: loop.Outcome) -> None:
    if len(outcome.history) > 1:
        report.say_curve(outcome.history)
    say(f"step {outcome.state.step} is saved in {plan.out}; here is a sample")
    model = plan.config, tpu_utils.to_host(outcome.state.variables), plan.tokenizer
    with debugger.plain_training(lesson) if plan.is_debugged else nullcontext():
        say_sampled(continue_text(lesson, model, "\n", Sampling()))
    say("")
    report.say_if_overfitted(outcome.val_losses)


def main(lesson: Lesson, texts: list[str], flags: Flags) -> None:
    saved, holder = start.find_save(flags["out"])
    try:
        with hosts.together():
            plan = make_plan(lesson, flags, texts or [_bundled_text(lesson)], saved)
        starting_line = start.prepare(lesson, plan, saved, holder)
    except UserError as error:
        if saved is None:
            raise
        raise UserError(f"{error}; {saved.how_to_resume(Path(flags['out']))}") from None
    plan, outcome = starting_line.plan, loop.run(lesson, starting_line)
    if int(outcome.state.step) < plan.recipe.steps:
        command = f"{plan.beginning.command} --out {shlex.quote(str(plan.out))}"
        with suppress(OSError):  # the terminal may be gone
            say(f"stopped and saved: to resume, run {command}")
        sys.exit(130)
    _conclude(lesson, plan, outcome)
