"""Writing a run's folder: its saves, and log.jsonl with an object for each logged step."""

import json
import re
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tpu_utils import require

from .. import Lesson, TrainState
from ..model import model_folder
from ..model.likeness import likeness_of
from ..model.run_note import COMMAND, RunNote
from ..model.safetensors import pack_tensors
from ..system.console import warn
from ..system.files import write_files
from .saved import LOG, optimizer_arrays
from .settings import Plan

Entry = dict[str, Any]


def _parse_entry(line: bytes) -> Entry | None:
    """The entry, if the line is whole."""
    with suppress(ValueError, LookupError, TypeError):
        entry = json.loads(line)
        numbers = entry["step"], entry["loss"], entry["tokens_per_second"], entry.get("val_loss", 0)
        return entry if all(isinstance(number, int | float) for number in numbers) else None
    return None


def read_log(folder: Path, step: int) -> list[Entry]:
    """The latest whole entry for each step up to `step`. Later ones will happen again."""
    lines = (folder / LOG).read_bytes().splitlines() if (folder / LOG).exists() else []
    entries = filter(None, map(_parse_entry, lines))
    return list({entry["step"]: entry for entry in entries if entry["step"] <= step}.values())


def _log_text(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


class Writer:
    """Logs and saves in the background, since on a bucket even a line takes longer than a step.

    Of the hosts in a pod, only one has a writer. It touches nothing before its first line.
    """

    def __init__(self, lesson: Lesson, plan: Plan, run: RunNote) -> None:
        """Go on from `run.step`. The caller holds the folder's lock."""
        self._plan, self.run, self._source = plan, run, lesson.source
        self._likeness = likeness_of(lesson, plan.config)
        self.history = read_log(plan.out, run.step)  # as it was before this process
        self._thread = ThreadPoolExecutor(1)
        self._jobs: deque[Future] = deque()
        self._unlogged: deque[Entry] = deque()
        self._has_begun = False

    def log(self, entry: Entry) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()  # if it failed, this raises
        self._unlogged.append(entry)
        self._jobs.append(self._thread.submit(self._append))

    def save(self, state: TrainState) -> None:
        """`state` must be on the host."""
        self._jobs.append(self._thread.submit(self._save, state))

    def wait(self) -> None:
        """Until all is written. If something failed, this raises."""
        while self._jobs:
            self._jobs.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()

    def _begin(self) -> None:
        """The command comes first: by it, a folder that has no save yet is known as a run's."""
        log = self._plan.out / LOG
        if log.exists() and not all(map(_parse_entry, log.read_bytes().split(b"\n")[:-1])):
            shutil.copyfile(log, copy := f"{log}.damaged-at-{self.run.step}")
            warn(f"left out the damaged lines of {log}; it is kept whole as {copy}")
        command = json.dumps(self._plan.command._asdict(), indent=1)
        write_files(self._plan.out, {COMMAND: [command], LOG: [_log_text(self.history)]})
        self._has_begun = True

    def _append(self) -> None:
        if not self._has_begun:
            self._begin()
        if entries := [self._unlogged.popleft() for _ in range(len(self._unlogged))]:
            with open(self._plan.out / LOG, "ab") as file:  # on a bucket, only closing saves
                file.write(_log_text(entries))

    def _save(self, state: TrainState) -> None:
        plan, step, arrays = self._plan, int(state.step), optimizer_arrays(state)
        finite = all(np.isfinite(A).all() for A in jax.tree.leaves((state.variables, arrays)))
        require(finite, f"the weights are not finite at step {step}: lower --lr")
        previous, self.run = self.run.step, self.run._replace(step=step)
        notes = dict(run=self.run._asdict(), lesson=self._likeness._asdict())
        files = model_folder.model_files(plan.config, state.variables, plan.tokenizer, **notes)
        more = {f"optimizer-{step}.safetensors": pack_tensors(arrays)}
        write_files(plan.out, more | {self._likeness.copy: [self._source]} | files)
        stale = rf"optimizer-({previous}\.safetensors|\d+\.safetensors\.tmp)"
        for path in plan.out.iterdir():  # the save before, and any that a kill cut short
            if re.fullmatch(stale, path.name):
                path.unlink()
