"""`train`: make a plan, get to the starting line, run, and say how it went."""

import os
import sys
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import tpu_utils
from tpu_utils import UserError, require

from .. import Lesson, TrainState
from ..model.hub import WEIGHTS
from ..run import loop, report, start
from ..run.first_command import command_line
from ..run.settings import Flags, make_plan
from ..system import debugger, hosts
from ..system.console import say
from ..system.files import locked
from .sample import Sampling, say_samples


def _bundled_text(lesson: Lesson) -> str:
    """Beside the lesson, or else beside us. data/ is installed as jax_transformer_data/."""
    homes = lesson.file.parent, Path(__file__).parents[2]
    folders = [home / name for home in homes for name in ("data", "jax_transformer_data")]
    found = [path for folder in folders if (path := folder / "shakespeare.txt").exists()]
    require(found, f"there is no {folders[0] / 'shakespeare.txt'}: name a text to train on")
    return os.path.relpath(found[0]) if found[0].is_relative_to(Path.cwd()) else str(found[0])


def _conclude(lesson: Lesson, began: start.Start, monitor: loop.Monitor, state: TrainState) -> None:
    plan = began.plan
    if began.material.leak:
        say(f"warning: {began.material.leak}")
    if len(monitor.history) > 1:
        report.say_curves({"*": {entry["step"]: entry["loss"] for entry in monitor.history}})
    say(f"step {state.step} is saved in {plan.out}; here is a sample")
    model = plan.config, tpu_utils.to_host(state.variables), plan.tokenizer
    for seed, (prompt, answer) in enumerate(began.material.prompts):
        how = Sampling(temperature=0) if answer else Sampling(seed=seed)
        with debugger.plain_training(lesson) if plan.is_debugged else nullcontext():
            say_samples(lesson, model, prompt, how)
        say(f"    (the right answer is {answer.strip()!r})" if answer else "")
    report.say_if_overfitted(monitor.val_losses)


def _prepare(lesson: Lesson, texts: list[str], flags: Flags, holder: int) -> start.Start:
    out = Path(flags["out"])
    saved = start.find_save(lesson, out, holder)
    try:
        with hosts.together():
            plan = make_plan(lesson, flags, texts or [_bundled_text(lesson)], saved)
        return start.prepare(lesson, plan, saved, holder)
    except UserError as error:
        if not saved:
            raise
        raise UserError(f"{error}; {saved.how_to_resume(lesson, out)}") from None


def main(lesson: Lesson, texts: list[str], flags: Flags) -> None:
    out = Path(flags["out"])
    has_save = hosts.from_all_hosts((out / WEIGHTS).exists())
    holder = has_save.index(True) if any(has_save) else 0  # the host that is to write the folder
    with ExitStack() as stack:
        with hosts.together():
            if hosts.host_index() == holder:  # before the folder is read, or it might change
                stack.enter_context(locked(out))
        began = _prepare(lesson, texts, flags, holder)
        monitor = loop.Monitor(lesson, began)
        state = loop.run(lesson, began, monitor)
    if monitor.stopping and began.plan.recipe.steps not in monitor.val_losses:
        with suppress(OSError):  # the terminal may be gone
            say(f"stopped and saved: to resume, run {command_line(lesson, texts, flags)}")
        sys.exit(130)
    _conclude(lesson, began, monitor, state)
