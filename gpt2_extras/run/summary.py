"""What a run's folder says of how it went. It needs no lesson, so it reads any lesson's runs."""

from __future__ import annotations

import json
import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..model.hub import WEIGHTS
from ..model.likeness import read_likeness
from ..model.safetensors import read_notes, read_shapes
from ..model.vocabulary import checksum, read_tokenizer
from ..system.files import read_json, reading
from .beginning import COMMAND
from .writer import Entry, read_log


@dataclass(frozen=True)
class Summary:
    folder: Path
    seed: int
    traits: dict[str, str]  # all else that it was told and given, as text
    source: Path | None  # the copy of the lesson that trained it; formats 1 and 2 have none
    tokenizer: str  # a checksum
    val_text: str  # a fingerprint
    val_tokens: int | None  # format 1 did not log them
    val_loss: float | None  # the last
    weights: int
    speed: float  # tokens a second
    log: list[Entry]


def is_run(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file() and "run" in read_notes(folder / WEIGHTS)


def _first_flags(folder: Path) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError):
        return dict(read_json(folder / COMMAND)["flags"])
    return {}


def summarise(folder: Path) -> Summary:
    weights, flags = folder / WEIGHTS, _first_flags(folder)
    with reading(weights):
        run = json.loads(read_notes(weights)["run"])
        settings, identity, step = dict(run["settings"]), dict(run["identity"]), int(run["step"])
        seed, steps, text = int(settings.pop("seed")), int(settings["steps"]), identity["the text"]
    log = [entry for entry in read_log(folder) if entry["step"] <= step]
    last = next((entry for entry in reversed(log) if "val_loss" in entry), {})
    traits = settings | {name: flags[name] for name in ("init", "template") if name in flags}
    traits |= {name: f"has {value}" for name, value in identity.items() if "text" in name}
    traits |= {"each_once": bool(run.get("each_once"))}
    traits["validated at"] = (
        "the end" if last.get("step") == steps else f"step {last.get('step', 0)}"
    )
    likeness = read_likeness(weights)
    return Summary(
        folder=folder,
        seed=seed,
        traits={name: str(value) for name, value in traits.items()},
        source=folder / Path(likeness.copy).name if likeness else None,
        tokenizer=checksum(read_tokenizer(folder, folder)),
        val_text=str(identity.get("the validation text", f"the last tenth of {text}")),
        val_tokens=last.get("val_tokens"),
        val_loss=last.get("val_loss"),
        weights=sum(map(math.prod, read_shapes(weights))),
        speed=statistics.median([entry["tokens_per_second"] for entry in log[1:] or log] or [0]),
        log=log,
    )
