"""A run's log.jsonl: one object a line, for each logged step."""

import json
import shutil
from pathlib import Path
from typing import Any

from tpu_utils import require

from ..system.console import warn
from ..system.files import reading, write_files

Entry = dict[str, Any]
_NAME = "log.jsonl"


def _parse(line: bytes) -> Entry | None:
    """The entry, if the line is one of ours and whole."""
    try:
        entry = json.loads(line)
        numbers = entry["step"], entry["loss"], entry["tokens_per_second"], entry.get("val_loss", 0)
    except (ValueError, LookupError, TypeError):
        return None
    return entry if all(isinstance(number, int | float) for number in numbers) else None


def _text(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def restart(folder: Path, step: int) -> list[Entry]:
    """Keep and give the entries up to `step`. What was logged after it will happen again."""
    path = folder / _NAME
    with reading(path):
        *lines, unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    parsed = [_parse(line) for line in lines if line.strip()]
    entries = [entry for entry in [*parsed, _parse(unfinished)] if entry]
    if None in parsed:
        require(step or entries, f"{path} is another program's: use another --out")
        shutil.copyfile(path, copy := f"{path}.damaged-at-{step}")
        warn(f"left out the damaged lines of {path}; it is kept whole as {copy}")
    history = [entry for entry in entries if entry["step"] <= step]
    write_files(folder, {_NAME: [_text(history)]})
    return history


def append(folder: Path, entries: list[Entry]) -> None:
    with open(folder / _NAME, "ab") as file:  # on a bucket, only closing saves
        file.write(_text(entries))
