"""What `sample` and `eval` share: the flags for using a trained model, and loading it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tpu_utils

from .. import Lesson
from ..model.model_folder import read_model
from ..run.presets import edited_defaults
from ..run.settings import Debug, Encoding, fill
from ..system import debugger
from ..system.console import alert
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_transformer import Config, Variables


@dataclass(frozen=True)
class Using:
    """How to use a trained model."""

    encoding: Encoding = "utf-8"
    dtype: Annotated[str, "of activations: float32 or bfloat16; default: the faster"] = ""
    debug: Debug = False

    def load(self, lesson: Lesson, model: str | Path) -> tuple[Config, Variables, Tokenizer]:
        """The variables are still on the host."""
        with debugger.unwatched():
            config, variables, tokenizer = read_model(lesson, model, alert)
        dtype = self.dtype or edited_defaults(lesson).get("dtype") or tpu_utils.fast_dtype()
        return fill(lesson.Config, vars(config) | {"dtype": dtype}), variables, tokenizer

    def watching(self, lesson: Lesson) -> AbstractContextManager[None]:
        plain = self.debug or debugger.wants_nans()
        return debugger.plain_inference(lesson) if plain else nullcontext()
