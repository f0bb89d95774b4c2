"""May this command go on from that save? Only if it is the same run, and can obey its flags."""

from tpu_utils import require

from .. import Lesson
from ..model.config_file import SHAPE
from ..model.hub import WEIGHTS
from ..model.likeness import copy_name, read_likeness
from ..model.run_note import RunNote, is_its_text
from ..system.console import say, warn
from ..system.files import require_same
from .saved import Saved
from .settings import ANOTHER, FOR_THIS_MACHINE, Plan


def _is_reread(plan: Plan, old: RunNote, new: RunNote) -> bool:
    """Is it an earlier release's run on these very files, which are now read in another way?"""
    if new.identity == old.identity or not old.is_older:
        return False
    if old.given:
        return old.given == new.given and all(new.given[:2])
    return is_its_text(old, plan.texts, plan.options, plan.tokenizer)


def _require_work(lesson: Lesson, plan: Plan, old: RunNote, changed: list[str]) -> None:
    """With no step left, nothing that is new could take effect."""
    steps = plan.recipe.steps
    if steps > old.step:
        return
    problem = f"--steps counts the whole run, which has done {old.step}"
    require(steps == old.step, f"{problem}: for {steps} more, give --steps {old.step + steps}")
    new = [name for name in changed if name in plan.fitting.fixed or name != "batch_size"]
    new += ["--profile"] * bool(plan.options.profile)
    trainer = read_likeness(plan.out / WEIGHTS)
    if trainer and trainer.copy != copy_name(lesson) and not old.is_older:
        new.append(lesson.file.name)
    problem = f"{plan.out} is finished, so another {', '.join(new)} would change nothing"
    require(not new, f"{problem}: give more than --steps {steps}, or {ANOTHER}")


def going_on(lesson: Lesson, plan: Plan, saved: Saved, new: RunNote) -> RunNote:
    """The note of the resumed run. `new` is that of a run that would begin with this plan."""
    old = saved.note
    is_reread = _is_reread(plan, old, new)
    names = SHAPE if is_reread else new.identity | old.identity
    wanted, found = ({name: run.identity.get(name) for name in names} for run in (new, old))
    remedy = f"; to begin a new run from its weights, give --init {plan.out} and another --out"
    require_same(f"this is not the run in {plan.out}", wanted, found, remedy)
    free = set(FOR_THIS_MACHINE) - (plan.fitting.fixed & {"dtype"})
    changed = [k for k, value in old.settings.items() if new.settings[k] != value and k not in free]
    _require_work(lesson, plan, old, changed)
    if saved.command:
        say(f"the folder has a save; {saved.how_to_resume(lesson, plan.out)}")
    if is_reread:
        warn(
            "this release reads or splits the run's files differently. The run goes on with the "
            "new reading, but may have trained on its validation text, so val_loss may be too good"
        )
    changes = old.changes
    for name in changed:
        say(f"{name} was {old.settings[name]}, and is now {new.settings[name]}")
        changes += f"({name} was {old.settings[name]} up to step {old.step})"
    leaks = new.leaks or old.leaks or is_reread
    return new._replace(step=old.step, changes=changes, leaks=leaks, peeks=old.peeks)
