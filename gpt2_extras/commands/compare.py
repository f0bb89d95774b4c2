"""`compare`: runs side by side, to see whether a change helped."""

import ast
import math
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_letters

from tpu_utils import UserError, require

from .. import Lesson
from ..model.hub import WEIGHTS
from ..model.likeness import read_likeness
from ..model.run_note import read_run_note
from ..model.safetensors import read_shapes
from ..model.vocabulary import checksum, read_tokenizer
from ..run import report
from ..run.first_command import read_first_command
from ..run.settings import Flags, Options
from ..run.writer import Entry, read_log
from ..system.console import say, warn
from ..system.files import reading


@dataclass(frozen=True)
class _Summary:
    """What a run's folder says of how it went. It needs no lesson, so it reads any lesson's."""

    folder: Path
    seed: int
    traits: dict[str, str]  # all else that it was told and given, as text
    source: Path  # the copy of the lesson that trained it; formats 1 and 2 have none
    tokenizer: str  # a checksum
    val_text: str  # a fingerprint
    val_tokens: int | None  # format 1 did not log them
    val_loss: float | None  # the last
    val_right: float | None
    flaw: str  # why that loss says nothing of its settings
    weights: int
    speed: float  # tokens a second
    log: list[Entry]


def _summarise(folder: Path) -> _Summary:
    weights = folder / WEIGHTS
    command = read_first_command(folder, [Options])
    flags = command.flags if command else {}
    with reading(weights):
        run = read_run_note(weights)
        if run is None:
            raise UserError("it has no save of a run")
        settings = dict(run.settings)
        seed = int(settings.pop("seed"))
        steps = int(settings["steps"])
        text = run.identity["the text"]
    log = [entry for entry in read_log(folder) if entry["step"] <= run.step]
    last = next((entry for entry in reversed(log) if "val_loss" in entry), {})
    traits = settings | ({"template": flags["template"]} if "template" in flags else {})
    traits |= {"init": Path(flags["init"])} if "init" in flags else {}
    traits |= {"resumed": run.changes} if run.changes else {}
    traits |= {name: f"has {value}" for name, value in run.identity.items() if "text" in name}
    traits |= {"each_once": run.each_once}
    is_whole = last.get("step", 0) >= steps
    traits["validated at"] = "the end" if is_whole else f"step {last.get('step', 0)}"
    leak = "was warned that it validates on what it trains on" if run.leaks else ""
    likeness = read_likeness(weights)
    return _Summary(
        folder=folder,
        seed=seed,
        traits={name: str(value) for name, value in traits.items()},
        source=folder / (Path(likeness.copy).name if likeness else "not kept"),
        tokenizer=checksum(read_tokenizer(folder, folder)),
        val_text=str(run.identity.get("the validation text", f"the last tenth of {text}")),
        val_tokens=last.get("val_tokens"),
        val_loss=last.get("val_loss"),
        val_right=last.get("val_right"),
        flaw=leak if is_whole else "is unfinished",
        weights=sum(map(math.prod, read_shapes(weights))),
        speed=statistics.median([entry["tokens_per_second"] for entry in log[1:] or log] or [0]),
        log=log,
    )


@dataclass(frozen=True)
class _Group:
    """Runs that differ only in their seed."""

    mark: str
    runs: list[_Summary]

    @property
    def first(self) -> _Summary:
        return self.runs[0]

    @property
    def losses(self) -> list[float]:
        return [run.val_loss for run in self.runs if run.val_loss is not None]

    def curve(self) -> dict[int, float]:
        """The mean training loss at each logged step."""
        by_step = defaultdict(list)
        for entry in (entry for run in self.runs for entry in run.log):
            by_step[entry["step"]].append(entry["loss"])
        return {step: statistics.fmean(by_step[step]) for step in sorted(by_step)}


def _runs(words: list[str]) -> list[_Summary]:
    """A folder that is no run stands for the runs in it."""
    found = []
    for folder in map(Path, words):
        require(folder.exists(), f"there is no run '{folder}'")
        inner = sorted(path.parent for path in folder.glob(f"*/{WEIGHTS}"))
        for run in inner if inner and not (folder / WEIGHTS).exists() else [folder]:
            try:
                found.append(_summarise(run))
            except UserError as error:
                warn(f"leaving out {run}: {error}")
    require(found, "compare takes the folders of runs, as in: compare runs")
    return found


def _grouped(runs: list[_Summary]) -> list[_Group]:
    groups: dict[str, dict[int, _Summary]] = defaultdict(dict)
    for run in runs:
        scored_on = run.tokenizer, run.val_text, run.val_tokens
        key = repr((sorted(run.traits.items()), run.source.name, scored_on, run.flaw))
        twin = groups[key].setdefault(run.seed, run)
        if abs((twin.val_loss or 0) - (run.val_loss or 0)) > 0.001:  # something unseen differs
            groups[str(run.folder)][run.seed] = run
        elif twin is not run:  # it would hide the spread
            warn(f"leaving out {run.folder}, which has the settings and the seed of {twin.folder}")
    require(len(groups) <= len(ascii_letters), f"compare at most {len(ascii_letters)} kinds of run")
    marks = ascii_letters.swapcase()
    return [_Group(marks[i], list(group.values())) for i, group in enumerate(groups.values())]


def _definitions(source: Path) -> dict[str, str]:
    """A lesson's functions and classes, without their comments. It is parsed, and never run."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        body = ast.parse(source.read_bytes()).body
        named = (node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef))
        return {node.name: ast.dump(node) for node in named}
    return {}


def _differences(run: _Summary, firsts: list[_Summary]) -> str:
    """The run's value for whatever the groups do not all share."""
    names = dict.fromkeys(name for other in firsts for name in other.traits)
    varied = [name for name in names if len({other.traits.get(name) for other in firsts}) > 1]
    parts = [f"{name} {run.traits[name]}" for name in varied if name in run.traits]
    if len({other.source.name for other in firsts}) > 1:
        parts.append(f"source {run.source.name}")
        ours, theirs = _definitions(run.source), _definitions(firsts[0].source)
        edited = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        if ours and theirs and edited:
            parts[-1] += f" (differs from A's in {_some(edited)})"
    return ", ".join(parts)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def _say_table(groups: list[_Group]) -> None:
    say("   seeds  val_loss   spread        weights   tokens/s  runs: what differs")
    for group in groups:
        mean = f"{statistics.fmean(group.losses):.4f}" if group.losses else "none yet"
        spread = f"{statistics.stdev(group.losses):.4f}" if len(group.losses) > 1 else "-"
        speed = statistics.median(run.speed for run in group.runs)
        numbers = f"{len(group.runs):>7}{mean:>10}{spread:>9}{group.first.weights:>15,}"
        numbers += f"{speed:>11,.0f}"
        if shares := [run.val_right for run in group.runs if run.val_right is not None]:
            numbers += f"  {statistics.fmean(shares):.2%} right"
        differences = _differences(group.first, [other.first for other in groups])
        names = _some([str(run.folder) for run in group.runs])
        text = f"{names}: {differences}" if differences else names
        say(f"{group.mark}{numbers}  {text}".replace("\n", r"\n").replace("\t", r"\t"))


def _obstacle(one: _Summary, other: _Summary) -> str:
    """Why the losses of two runs cannot be compared, if they cannot."""
    if flawed := [run for run in (one, other) if run.flaw]:
        return f"{flawed[0].folder} {flawed[0].flaw}"
    if one.tokenizer != other.tokenizer:
        return "their tokenizers differ; compare the bits per byte that `eval` gives"
    if one.val_text != other.val_text:
        return "their validation texts differ; `eval` can score both on one text"
    if one.val_tokens and other.val_tokens and one.val_tokens != other.val_tokens:
        return "--eval-tokens gave them different parts of the validation text"
    return ""


def _verdict(group: _Group, earlier: list[_Group]) -> str:
    """Against the first of the `earlier` groups that it can be compared with."""
    base = next((g for g in earlier if not _obstacle(group.first, g.first)), earlier[0])
    if obstacle := _obstacle(group.first, base.first):
        return f"{group.mark} cannot be compared with {base.mark}: {obstacle}"
    gap = statistics.fmean(group.losses) - statistics.fmean(base.losses)
    claim = f"{group.mark} is {abs(gap):.4f} {'lower' if gap < 0 else 'higher'} than {base.mark}"
    spreads = [statistics.stdev(g.losses) for g in (group, base) if len(g.losses) > 1]
    if not spreads:
        return f"{claim}, but one seed each cannot tell that from chance: run more, with --seed"
    if abs(gap) <= 2 * statistics.fmean(spreads):
        return f"{claim}, which is within the seeds' spread: it may be chance"
    return f"{claim}, which is beyond the seeds' spread"


def main(lesson: Lesson, words: list[str], flags: Flags) -> None:
    groups = _grouped(_runs(words))
    _say_table(groups)
    scored = [group for group in groups if group.losses]
    for i, group in enumerate(scored[1:], 1):
        say(_verdict(group, scored[:i]))
    if curves := {group.mark: group.curve() for group in groups if group.curve()}:
        say("training loss, as the mean over seeds; * is where curves meet")
        report.say_curves(curves, height=16)
