"""`compare`: runs side by side, to see whether a change helped."""

import ast
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import ascii_letters

from tpu_utils import require

from .. import Lesson
from ..run import report
from ..run.settings import Flags
from ..run.summary import Summary, is_run, summarise
from ..system.console import say, warn


@dataclass(frozen=True)
class _Group:
    """Runs that differ only in their seed."""

    mark: str
    runs: list[Summary]

    @property
    def first(self) -> Summary:
        return self.runs[0]

    @property
    def losses(self) -> list[float]:
        return [run.val_loss for run in self.runs if run.val_loss is not None]

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    def curve(self) -> dict[int, float]:
        """The mean training loss at each logged step."""
        by_step = defaultdict(list)
        for entry in (entry for run in self.runs for entry in run.log):
            by_step[entry["step"]].append(entry["loss"])
        return {step: statistics.fmean(by_step[step]) for step in sorted(by_step)}


def _runs(words: list[str]) -> list[Summary]:
    """A folder that is no run stands for the runs in it."""
    found = []
    for folder in map(Path, words):
        require(folder.exists(), f"there is no run '{folder}'")
        runs = [folder] if is_run(folder) else list(filter(is_run, sorted(folder.glob("*"))))
        if not runs:
            warn(f"leaving out {folder}, which has no save of a run")
        found += runs
    require(found, "compare takes the folders of runs, as in: compare runs/*")
    return list(map(summarise, found))


def _source_name(run: Summary) -> str:
    return run.source.name if run.source else "not kept"


def _grouped(runs: list[Summary]) -> list[_Group]:
    groups: dict[str, dict[int, Summary]] = defaultdict(dict)
    for run in runs:
        scored_on = run.tokenizer, run.val_text, run.val_tokens
        group = groups[repr((sorted(run.traits.items()), _source_name(run), scored_on))]
        if (twin := group.setdefault(run.seed, run)) is not run:  # it would hide the spread
            warn(f"leaving out {run.folder}, which has the settings and the seed of {twin.folder}")
    require(len(groups) <= len(ascii_letters), f"compare at most {len(ascii_letters)} kinds of run")
    marks = ascii_letters.swapcase()
    return [_Group(marks[i], list(group.values())) for i, group in enumerate(groups.values())]


def _definitions(source: Path | None) -> dict[str, str]:
    """A lesson's functions and classes, without their comments. It is parsed, and never run."""
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        body = ast.parse(source.read_bytes() if source else "").body
        named = (node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef))
        return {node.name: ast.dump(node) for node in named}
    return {}


def _differences(run: Summary, firsts: list[Summary]) -> str:
    """The run's value for whatever the groups do not all share."""
    names = dict.fromkeys(name for other in firsts for name in other.traits)
    varied = [name for name in names if len({other.traits.get(name) for other in firsts}) > 1]
    parts = [f"{name} {run.traits[name]}" for name in varied if name in run.traits]
    if len(set(map(_source_name, firsts))) > 1:
        parts.append(f"source {_source_name(run)}")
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
        spread = "-" if group.spread is None else f"{group.spread:.4f}"
        speed = statistics.median(run.speed for run in group.runs)
        numbers = (
            f"{len(group.runs):>7}{mean:>10}{spread:>9}{group.first.weights:>15,}{speed:>11,.0f}"
        )
        differences = _differences(group.first, [other.first for other in groups])
        names = _some([str(run.folder) for run in group.runs])
        text = f"{names}: {differences}" if differences else names
        say(f"{group.mark}{numbers}  {text}".replace("\n", r"\n").replace("\t", r"\t"))


def _obstacle(one: Summary, other: Summary) -> str:
    """Why the losses of two runs cannot be compared, if they cannot."""
    if one.tokenizer != other.tokenizer:
        return "their tokenizers differ; `eval` gives bits per byte, which can be"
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
    spreads = [g.spread for g in (group, base) if g.spread is not None]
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
