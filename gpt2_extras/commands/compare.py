"""`compare`: runs side by side, to see whether a change helped."""

import ast
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median, stdev
from string import ascii_letters

from tpu_utils import UserError, require

from .. import Lesson
from ..model.hub import WEIGHTS
from ..model.likeness import definitions, measure_of, read_likeness, read_source
from ..model.run_note import read_run_note
from ..model.safetensors import read_shapes
from ..model.vocabulary import checksum, read_tokenizer
from ..run import report
from ..run.first_command import read_first_command
from ..run.settings import Flags, Options
from ..run.writer import read_log
from ..system.console import say, warn
from ..system.files import reading

_IF_SCORED_OTHERWISE = (  # for each part of `scored_on`
    "their tokenizers differ; compare the bits per byte that `eval` gives",
    "their validation texts differ; `eval` can score both on one text",
    "--eval-tokens gave them different parts of the validation text",
    "their functions `surprises` differ, so their losses may be of different tasks",
)


class _Run:
    """What a run's folder says of how it went. It needs no lesson, so it reads any lesson's."""

    def __init__(self, folder: Path) -> None:
        if not (note := read_run_note(weights := folder / WEIGHTS)):
            raise UserError("it has no save of a run")
        self.folder, self.log = folder, read_log(folder, note.step)
        self.last = next((entry for entry in reversed(self.log) if "val_loss" in entry), {})
        traits = note.settings | {k: f"has {v}" for k, v in note.identity.items() if "text" in k}
        with reading(weights):
            self.seed = traits.pop("seed")
            is_whole = self.last.get("step", 0) >= traits["steps"]
            val_text = traits.get("the validation text", f"the last tenth of {traits['the text']}")
        if command := read_first_command(folder, [Options]):
            traits["template"] = command.flags.get("template", "")
            traits["init"] = command.flags.get("init", "").removeprefix("./").rstrip("/")
        traits |= {"resumed": note.changes, "each_once": note.each_once}
        traits["validated at"] = "the end" if is_whole else f"step {self.last.get('step', 0)}"
        # All that it was told and given but its seed, as text.
        self.traits = {name: str(value) for name, value in traits.items() if value != ""}
        likeness = read_likeness(weights)
        self.source = folder / (Path(likeness.copy).name if likeness else "not kept")
        self.code = read_source(self.source)
        self.weights = sum(map(math.prod, read_shapes(weights)))
        self.speed = median([e["tokens_per_second"] for e in self.log[1:] or self.log] or [0])
        leak = "may have trained on its validation text" if note.leaks else ""
        leak = "has a model that can see its targets" if note.peeks else leak
        self.flaw = leak if is_whole else "is unfinished"  # why its loss says nothing
        tokenizer = checksum(read_tokenizer(folder, folder))
        self.scored_on = tokenizer, val_text, self.last.get("val_tokens"), measure_of(self.code)


def _runs(words: list[str]) -> list[_Run]:
    """A folder that is no run stands for the runs in it."""
    found = []
    for folder in map(Path, words):
        require(folder.exists(), f"there is no run '{folder}'")
        inner = sorted(path.parent for path in folder.glob(f"*/{WEIGHTS}"))
        for run in inner if inner and not (folder / WEIGHTS).exists() else [folder]:
            try:
                found.append(_Run(run))
            except UserError as error:
                warn(f"leaving out {run}: {error}")
    require(found, "compare takes the folders of runs, as in: compare runs")
    return found


def _grouped(runs: list[_Run]) -> dict[str, list[_Run]]:
    """Runs that differ only in their seed, under a letter for each group."""
    groups: dict[str, dict] = defaultdict(dict)
    for run in runs:
        key = repr((sorted(run.traits.items()), run.source.name, run.scored_on, run.flaw))
        twin = groups[key].setdefault(run.seed, run)
        if abs(twin.last.get("val_loss", 0) - run.last.get("val_loss", 0)) > 0.001:
            groups[str(run.folder)][run.seed] = run  # something that we cannot see differs
        elif twin is not run:  # it would hide the spread
            warn(f"leaving out {run.folder}, which has the settings and the seed of {twin.folder}")
    require(len(groups) <= 52, "compare at most 52 kinds of run")
    marks = ascii_letters.swapcase()
    return {marks[i]: list(group.values()) for i, group in enumerate(groups.values())}


def _losses(group: list[_Run]) -> list[float]:
    return [run.last["val_loss"] for run in group if run.last]


def _curve(group: list[_Run]) -> dict[int, float]:
    """The mean training loss at each logged step."""
    by_step = defaultdict(list)
    for run in group:
        for entry in run.log:
            by_step[entry["step"]].append(entry["loss"])
    return {step: fmean(by_step[step]) for step in sorted(by_step)}


def _definitions(source: bytes) -> dict[str, str]:
    return {name: ast.dump(node) for name, node in definitions(source).items()}


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def _differences(run: _Run, firsts: list[_Run]) -> str:
    """The run's value for whatever the groups do not all share."""
    parts = [
        f"{name} {value}"
        for name, value in run.traits.items()
        if any(other.traits.get(name) != value for other in firsts)
    ]
    if any(other.source.name != run.source.name for other in firsts):
        ours, theirs = _definitions(run.code), _definitions(firsts[0].code)
        edited = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        where = f" (differs from A's in {_some(edited)})" if ours and theirs and edited else ""
        parts.append(f"source {run.source.name}{where}")
    return ": " + ", ".join(parts) if parts else ""


def _row(group: list[_Run], firsts: list[_Run]) -> str:
    losses, last = _losses(group), group[0].last
    mean = f"{fmean(losses):.4f}" if losses else "none yet"
    spread = f"{stdev(losses):.4f}" if losses[1:] else "-"
    speed = median(run.speed for run in group)
    row = f"{len(group):>7}{mean:>10}{spread:>9}{group[0].weights:>15,}{speed:>11,.0f}"
    if "val_right" in last:
        right = fmean(run.last["val_right"] for run in group)
        row += f"  {right:.2%} right of {last.get('val_examples', 'its examples')}"
        row += f" ({last['left_out']} were too long)" if last.get("left_out") else ""
    return f"{row}  {_some([str(run.folder) for run in group])}{_differences(group[0], firsts)}"


def _obstacle(one: _Run, other: _Run) -> str:
    """Why the losses of two runs cannot be compared, if they cannot."""
    reasons = [f"{run.folder} {run.flaw}" for run in (one, other) if run.flaw]
    for reason, *both in zip(_IF_SCORED_OTHERWISE, one.scored_on, other.scored_on, strict=True):
        if all(both) and both[0] != both[1]:
            reasons.append(reason)
    return reasons[0] if reasons else ""


def _verdict(mark: str, earlier: list[str], groups: dict[str, list[_Run]]) -> str:
    """Against the first of the `earlier` groups that it can be compared with."""
    obstacles = {other: _obstacle(groups[mark][0], groups[other][0]) for other in earlier}
    base = min(earlier, key=lambda other: bool(obstacles[other]))
    if obstacles[base]:
        return f"{mark} cannot be compared with {base}: {obstacles[base]}"
    ours, theirs = _losses(groups[mark]), _losses(groups[base])
    if not (gap := round(fmean(ours) - fmean(theirs), 4)):
        return f"{mark} has the same loss as {base}"
    claim = f"{mark} is {abs(gap):.4f} {'lower' if gap < 0 else 'higher'} than {base}"
    spreads = [stdev(losses) for losses in (ours, theirs) if losses[1:]]
    if not spreads:
        return f"{claim}, but one seed each cannot tell that from chance: run more, with --seed"
    if abs(gap) <= 2 * fmean(spreads):
        return f"{claim}, which is within the seeds' spread: it may be chance"
    return f"{claim}, which is beyond the seeds' spread"


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    groups = _grouped(_runs(words))
    say("   seeds  val_loss   spread        weights   tokens/s  runs: what differs")
    for mark, group in groups.items():
        say(mark + _row(group, [first for first, *_ in groups.values()]))
    scored = [mark for mark in groups if _losses(groups[mark])]
    for i, mark in enumerate(scored[1:], 1):
        say(_verdict(mark, scored[:i], groups))
    if curves := {mark: curve for mark in groups if (curve := _curve(groups[mark]))}:
        say("training loss, as the mean over seeds; * is where curves meet")
        report.say_curves(curves, height=16)
