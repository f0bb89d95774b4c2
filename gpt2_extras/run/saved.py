"""Reading a run's folder: a model, plus the optimiser's state, the log, its command and its lesson.

A save counts once model.safetensors has been renamed into place. Its header names the step, and so
the optimizer file, which is there already. The one before is deleted only afterwards.
"""

from __future__ import annotations

import json
import platform
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tpu_utils import require

from .. import Lesson
from ..model import config_file, format_1, model_folder
from ..model.hub import TOKENIZER_FILES, WEIGHTS
from ..model.safetensors import read_notes, read_tensors
from ..model.vocabulary import read_tokenizer
from ..system.console import alert
from ..system.files import read_json, reading, require_same
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_transformer import Config, TrainState

VERSION = 3
COMMAND = "command.json"


@dataclass(frozen=True)
class Beginning:
    """The command that began a run."""

    command: str  # without --out
    flags: dict[str, Any]  # those that a resume keeps


@dataclass(frozen=True)
class Saved:
    """What a folder's last save says of its run."""

    step: int
    identity: dict[str, Any]  # must not change on resume,
    settings: dict[str, Any]  # and may
    format_1_split: bool  # it began in format 1, which joined all files and cut off a tenth
    beginning: Beginning | None  # format 1 kept none

    @staticmethod
    def from_dict(values: dict[str, Any]) -> Saved:
        """The reverse of `asdict`."""
        beginning = values["beginning"] and Beginning(**values["beginning"])
        return replace(Saved(**values), beginning=beginning)

    def how_to_resume(self, folder: Path) -> str:
        if self.beginning is None:
            return f"to resume {folder}, give the text and any --init or --tokenizer it began with"
        return f"the run began as: {self.beginning.command} --out {shlex.quote(str(folder))}"


def _read_beginning(folder: Path) -> Beginning | None:
    """The weights are good without it, so damage here is no reason to stop."""
    with suppress(ValueError, LookupError, TypeError):
        saved = read_json(folder / COMMAND)
        return Beginning(str(saved["command"]), dict(saved["flags"]))
    return None


def read_saved(folder: Path) -> Saved | None:
    """The last save's header, or None if there is no save and the folder is free to use."""
    refusal, weights = f"cannot resume {folder}, so use another --out", folder / WEIGHTS
    if not weights.exists():
        patterns = "config.json", "optimizer-*.safetensors", *TOKENIZER_FILES
        taken = any(any(folder.glob(pattern)) for pattern in patterns)
        first_save_was_cut = Path(f"{weights}.tmp").exists()
        require(not taken or first_save_was_cut, f"{refusal}: it lacks {WEIGHTS}")
        return None
    notes = read_notes(weights)
    require("run" in notes, f"{refusal}: it holds a model that was not trained here")
    with reading(weights):
        run = json.loads(notes["run"])
        require(run["version"] <= VERSION, f"{refusal}: a later release wrote it")
        format_1_split = format_1.began_so(run)
        identity, settings = dict(run["identity"]), dict(run["settings"])
        return Saved(int(run["step"]), identity, settings, format_1_split, _read_beginning(folder))


def where_to_resume(folder: Path) -> str:
    """For a host that has lost another."""
    with suppress(ValueError, OSError):
        if saved := read_saved(folder):
            save = f"the save of step {saved.step} in {folder} on {platform.node()}"
            return f"run the command on every host with --out {folder}, to resume from {save}"
    return "run the command on every host; training resumes from the last save in its --out"


def _optimizer_name(path: tuple[Any, ...]) -> str | None:
    """The name, such as "mean.wte.weight", of a state's array. None if the model's file has it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return None if name.split(".")[0] in ("step", "variables") else name


def optimizer_arrays(state: TrainState) -> dict[str, Any]:
    named = ((_optimizer_name(path), A) for path, A in jax.tree.leaves_with_path(state))
    return {name: A for name, A in named if name}


def read_state(
    lesson: Lesson, folder: Path, saved: Saved, config: Config
) -> tuple[TrainState, Tokenizer]:
    """The saved state, on the host and shaped as the lesson's own, and the folder's tokenizer."""
    trained = model_folder.read_config(lesson, folder, folder)
    tokenizer = read_tokenizer(folder, folder)
    refusal = f"cannot resume {folder} with this file's"
    variables = read_tensors(folder / WEIGHTS)
    shapes = jax.tree.map(np.shape, variables)
    require_same(f"{refusal} model", lesson.variable_shapes(config), shapes)

    fresh = lesson.init_state(variables)._replace(step=np.int32(saved.step))
    found = read_tensors(folder / f"optimizer-{saved.step}.safetensors")
    wanted = jax.tree.map(np.shape, optimizer_arrays(fresh))
    require_same(f"{refusal} optimiser", wanted, jax.tree.map(np.shape, found))

    for doubt in model_folder.doubts(lesson, trained, folder, training=True):
        alert(doubt)

    def restore(path: tuple[Any, ...], A: Any) -> Any:
        name = _optimizer_name(path)
        return found[name].astype(jax.typeof(A).dtype, copy=False) if name else A

    return jax.tree.map_with_path(restore, fresh), tokenizer


def require_resumable(lesson: Lesson, folder: Path, saved: Saved, identity: dict[str, Any]) -> None:
    config_file.require_fields(saved.settings, [lesson.Config, lesson.Recipe], folder)
    require_same(f"this command is not that of the run in {folder}", identity, saved.identity)
