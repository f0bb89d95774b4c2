"""Flags, made from the fields of dataclasses."""

import argparse
from collections.abc import Sequence
from dataclasses import Field, fields
from functools import partial
from typing import Any, NoReturn, get_args, get_type_hints

from tpu_utils import UserError, require

from ..run.first_command import spelling
from ..run.presets import DEFAULTS, PRESETS
from ..run.settings import Flags

_ELSEWHERE = {  # our flags, and what nanoGPT, llm.c and transformers call them
    "--steps": "epochs num-epochs num-train-epochs max-iters max-steps iters num-iterations",
    "--n-ctx": "block-size seq-len sequence-length max-length context",
    "--lr": "learning-rate",
    "--warmup": "warmup-iters warmup-steps",
    "--clip": "grad-clip max-grad-norm",
    "--out": "out-dir output-dir",
    "--init": "init-from",
    "--eval-every": "eval-interval",
    "--tokens": "max-new-tokens",
    "--samples": "num-samples",
}


class Parser(argparse.ArgumentParser):
    """Makes a flag of each field of `kinds`. A flag that is not given stays absent."""

    def __init__(self, title: str, kinds: Sequence[Any], usage: str, description: str) -> None:
        style = partial(argparse.RawDescriptionHelpFormatter, width=100)
        super().__init__(None, usage, description, formatter_class=style, allow_abbrev=False)
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self._group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        self._ours = set(DEFAULTS)
        for kind in kinds:
            if kind.__module__.startswith("gpt2_extras"):
                self._ours |= {field.name for field in fields(kind)}
            hints = get_type_hints(kind, include_extras=True)
            for field in fields(kind):
                is_taken = spelling(field.name) in ("--words", *self._option_string_actions)
                problem = f"the name of {kind.__name__}'s field {field.name} is taken by a flag"
                require(not is_taken, f"{problem}: rename the field")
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
        if kind in (int, float):
            about += f" (default: {PRESETS['small'].get(field.name, field.default)})"
        if way := ways.get(kind):
            self._group.add_argument(spelling(field.name), help=about.replace("%", "%%"), **way)

    def _hint(self, word: str) -> str:
        name = word.partition("=")[0].lstrip("-").replace("_", "-")
        meant = next((flag for flag, names in _ELSEWHERE.items() if name in names.split()), "")
        ours = [flag for flag in (meant or f"--{name}",) if flag in self._option_string_actions]
        unit = ", which counts updates and not passes" if "epochs" in name else ""
        return f"; here that is {ours[0]}{unit}" if ours else ""

    def flags(self, argv: Sequence[str]) -> tuple[list[str], Flags]:
        """The words that are not flags, and the flags."""
        known, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._hint(unknown[0])}")
        flags = vars(known)
        for name, value in flags.items():
            lowest = 0 if name in self._ours else -(2**31)  # a field of the user's may be negative
            if isinstance(value, int | float) and not lowest <= value < 2**31:
                self.error(f"{spelling(name)} must be from {lowest} to 2**31 - 1, not {value}")
        return flags.pop("words"), flags

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")
