"""All that is done only for the runs of format 1, which must go on as they began.

That format had no command.json and no notes beside `run`. It joined all files, whatever their
names, and validated on the last tenth. `Corpus(format_1=True)` reads the files as it did.
"""

from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import Lesson
from ..text.split import Sources, sort_by_name
from . import config_file


def model_fields(lesson: Lesson, saved: dict[str, Any], model: str | Path) -> dict[str, Any]:
    """The fields added to a Config were kept only among the settings of the run."""
    settings = config_file.from_json(saved)
    config_file.require_fields(settings, [lesson.Config, lesson.Recipe], model)
    names = {field.name for field in fields(lesson.Config)}
    config = lesson.Config(**{name: settings[name] for name in names & set(settings)})
    return config_file.model_fields(config)


def likeliest_presets(
    lesson: Lesson, settings: dict[str, Any], presets: dict[str, dict[str, Any]]
) -> list[str]:
    """The preset's name was not kept, so take those that explain the most settings."""
    defaults = {field.name: field.default for field in fields(lesson.Recipe)}
    defaults |= {"init_std": 0.02, "dropout": 0.0}  # the shape's defaults were never used
    counts = {
        name: sum((defaults | preset).get(key) == value for key, value in settings.items())
        for name, preset in presets.items()
    }
    return [name for name, count in counts.items() if count == max(counts.values())]


def leak_warning(sources: Sources) -> str:
    """For an older run that joins train files with their val files or raw text, else empty."""
    if sort_by_name(sources.train).train == sources.train:
        return ""
    cause = "warning: this run began by joining its train files with the others, and keeps that."
    remedy = "For one to trust, start again with another --out."
    return f"{cause}\nIt leaks, so val_loss is too good. {remedy}"
