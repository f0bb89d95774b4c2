"""Flags, made from the fields of dataclasses, and the typed settings that they become."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import Field, fields, replace
from functools import partial
from typing import Any, NoReturn, get_args, get_type_hints

from tpu_utils import UserError, require

from .. import Lesson
from ..model import config_file, hub, model_folder
from ..model.likeness import lesson_file
from ..model.vocabulary import load_tokenizer
from ..run.run_folder import Beginning, Saved
from ..run.settings import PRESETS, Fitting, Options, Plan, edited_defaults, require_within_limits
from ..system.files import require_same
from ..text.tokenizer import Tokenizer

Flags = dict[str, Any]  # only those that were given
_FOR_THIS_MACHINE = "dtype", "accumulate", "remat", "shard_adam"  # a save's values are not kept
_FOR_THIS_TIME = "out", "debug", "profile", "remat", "shard_adam"  # nor the first command's


def _spelling(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class Parser(argparse.ArgumentParser):
    """Makes a flag of each field of `kinds`. A flag that is not given stays absent."""

    def __init__(self, title: str, kinds: Sequence[Any], usage: str, description: str) -> None:
        style = partial(argparse.RawDescriptionHelpFormatter, width=100)
        super().__init__(None, usage, description, formatter_class=style, allow_abbrev=False)
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self._group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        for kind in kinds:
            hints = get_type_hints(kind, include_extras=True)
            for field in fields(kind):
                if field.name != "n_vocab":  # the tokenizer decides it
                    self._add_field(field, hints[field.name])

    def _add_field(self, field: Field[Any], hint: Any) -> None:
        kind, about = get_args(hint)[:2] if hasattr(hint, "__metadata__") else (hint, "")
        ways: dict[Any, dict[str, Any]] = {
            int: {"type": int, "metavar": "N"},
            float: {"type": float, "metavar": "N"},
            str: {"metavar": "S"},
            bool: {"action": argparse.BooleanOptionalAction if field.default else "store_true"},
        }
        if field.name == "val":
            ways[kind] = {"action": "append", "metavar": "S"}
        if way := ways.get(kind):
            self._group.add_argument(_spelling(field.name), help=about.replace("%", "%%"), **way)

    def flags(self, argv: Sequence[str]) -> tuple[list[str], Flags]:
        """The words that are not flags, and the flags."""
        flags = vars(self.parse_intermixed_args(argv))
        for name, value in flags.items():
            if isinstance(value, int | float) and not 0 <= value < 2**31:
                self.error(f"{_spelling(name)} must be from 0 to 2**31 - 1, not {value}")
        return flags.pop("words"), flags

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def beginning(lesson: Lesson, texts: Sequence[str], flags: Flags) -> Beginning:
    """The command, to be kept in its run's folder. That may move, so --out is left off."""
    file = lesson_file(lesson)
    is_installed = (file.parent / "jax_transformer_data").exists()
    words = ["python", *(["-m", file.stem] if is_installed else [file.name]), *texts]
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(_spelling(name if value else f"no_{name}"))
        elif name != "out":
            for one in value if isinstance(value, list) else [value]:
                words += [_spelling(name), str(one)]
    lasting = {name: value for name, value in flags.items() if name not in _FOR_THIS_TIME}
    return Beginning(shlex.join(words), lasting)


def fill(kind: Any, values: dict[str, Any]) -> Any:
    """The dataclass `kind`, with those of `values` that are its fields. Errors name flags."""
    own = {field.name: values[field.name] for field in fields(kind) if field.name in values}
    try:
        return kind(**config_file.from_json(own))
    except UserError as error:
        names = "|".join(field.name for field in fields(kind))
        message = re.sub(rf"(?<![\w-])({names})\b", lambda name: _spelling(name[0]), str(error))
        raise UserError(message) from None


def _preset_name(flags: Flags) -> str:
    name = flags.get("preset", "finetune" if flags.get("init") else "small")
    require(name in PRESETS, f"--preset must be one of {', '.join(PRESETS)}")
    require(name != "finetune" or flags.get("init"), "--preset finetune needs --init MODEL")
    return name


def _inherited(flags: Flags, saved: Saved | None) -> tuple[Flags, dict[str, Any]]:
    """What a resumed run keeps unless it is told otherwise: flags, and settings.

    The settings take the preset's place, so a preset that has changed since does not matter.
    """
    if saved is None:
        return {}, {}
    first = saved.beginning.flags if saved.beginning else {}
    if saved.beginning and flags.get("preset") not in (None, _preset_name(first)):
        return {}, {}  # another preset is another recipe
    settings = {k: v for k, v in saved.settings.items() if k not in _FOR_THIS_MACHINE}
    was_cut = "warmup" not in first and settings["warmup"] == settings["steps"] // 4
    if was_cut and flags.get("steps", settings["steps"]) != settings["steps"]:
        del settings["warmup"]  # it was fitted to the old number of steps
    return {name: settings.get(name, value) for name, value in first.items()}, settings


def resolve(
    lesson: Lesson, flags: Flags, saved: Saved | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each value, and where it came from. A later source beats an earlier one."""
    first_flags, settings = _inherited(flags, saved)
    flags = first_flags | flags
    name = _preset_name(flags)
    preset = f"--preset {name}", PRESETS[name] | {"preset": name}
    edits = "an edit", edited_defaults(lesson)
    sources = [edits, preset] if "preset" in flags else [preset, edits]
    sources += [("the saved run", settings), ("a flag", flags)]
    values = {name: value for _, source in sources for name, value in source.items()}
    if values.get("init"):
        require("tokenizer" not in flags, "--init has its own tokenizer: drop --tokenizer")
    return values, {name: origin for origin, source in sources for name in source}


def _fixed(origins: dict[str, str]) -> frozenset[str]:
    """The settings that were chosen, and so are not fitted. Only a flag pins the batch size."""
    pinned = {"an edit": set(origins) - {"batch_size"}, "the saved run": {"steps", "warmup"}}
    pinned["a flag"] = set(origins)
    return frozenset(name for name, origin in origins.items() if name in pinned.get(origin, ()))


def _shape_of_init(
    lesson: Lesson, init: str, values: dict[str, Any], flags: Flags, may_shorten: bool
) -> Flags:
    with hub.opened(init, "config.json") as folder:
        shape = config_file.model_fields(model_folder.read_config(lesson, folder, init))
    if may_shorten:
        shape["n_ctx"] = min(shape["n_ctx"], values["n_ctx"])
    fixed = {name: shape[name] for name in config_file.SHAPE}
    asked = {name: flags.get(name, size) for name, size in fixed.items()}
    require_same(f"flags cannot change the shape of {init}", asked, fixed)
    return shape | {name: values[name] for name in shape if name in values and name not in fixed}


def make_plan(lesson: Lesson, flags: Flags, saved: Saved | None = None, tokens: str = "") -> Plan:
    """The plan of a training command. `tokens` names its token files, if it has any."""
    values, origins = resolve(lesson, flags, saved)
    fixed = _fixed(origins)
    options, recipe = fill(Options, values), fill(lesson.Recipe, values)
    vocabulary = options.init or options.tokenizer or ("gpt2" if tokens else "")
    origins["n_vocab"] = "the tokenizer"
    if options.init:
        may_shorten = origins.get("n_ctx") in ("a flag", "an edit", "the saved run")
        values |= _shape_of_init(lesson, options.init, values, flags, may_shorten)
        origins |= {name: "--init" for name in config_file.SHAPE if name not in flags}
    config = fill(lesson.Config, values)
    require_within_limits(config, recipe)
    try:
        tokenizer = load_tokenizer(vocabulary) if vocabulary else Tokenizer()
    except UserError as error:
        if options.init or options.tokenizer:
            raise
        raise UserError(f"{tokens} is taken to hold GPT-2's ids, but {error}") from None
    if options.init:
        model_folder.fit_tokenizer(tokenizer, config, options.init)
    else:
        config = replace(config, n_vocab=tokenizer.n_vocab)
    fitting = fill(Fitting, values | {"fixed": fixed})
    edits = {name: (default, origins[name]) for name, default in edited_defaults(lesson).items()}
    return Plan(config, recipe, options, fitting, tokenizer, vocabulary, edits)
