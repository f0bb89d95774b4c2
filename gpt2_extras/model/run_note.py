"""The note `run` in a model's weights, which says how it was trained here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..system.files import reading
from .safetensors import read_notes


@dataclass(frozen=True)
class RunNote:
    """The fields that an older format lacks have the values that it meant."""

    version: int
    step: int
    identity: dict[str, Any]
    settings: dict[str, Any]
    began: int
    each_once: bool
    changes: str
    leaks: bool


def read_run_note(weights: Path) -> RunNote | None:
    """None if there is no such file, or if it is a model from elsewhere."""
    text = read_notes(weights).get("run") if weights.exists() else None
    if text is None:
        return None
    with reading(weights):
        run = json.loads(text)
        is_first = run["version"] == 1 or run.get("format_1_split")
        return RunNote(
            version=int(run["version"]),
            step=int(run.get("step", 0)),
            identity=dict(run.get("identity", {})),
            settings=dict(run.get("settings", {})),
            began=int(run.get("began", 1 if is_first else 3)),
            each_once=bool(run.get("each_once")),
            changes=str(run.get("changes", "")),
            leaks=bool(run.get("leaks")),
        )
