"""What `sample` and `eval` share: their flags for a trained model, and loading it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tpu_utils import fast_dtype

from .. import Config, Lesson, Variables
from ..model.model_folder import read_model
from ..run.first_command import read_first_command
from ..run.presets import edited_defaults
from ..run.settings import Debug, Encoding, Options, fill
from ..system import debugger
from ..system.console import alert
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Using:
    """How to use a trained model."""

    encoding: Encoding = ""
    dtype: Annotated[str, "of activations: float32 or bfloat16; default: the faster"] = ""
    debug: Debug = False

    def load(self, lesson: Lesson, model: str | Path) -> tuple[Config, Variables, Tokenizer]:
        """The variables are still on the host."""
        with debugger.unwatched():
            config, variables, tokenizer = read_model(lesson, model, alert)
        dtype = self.dtype or edited_defaults(lesson).get("dtype") or fast_dtype()
        return fill(lesson.Config, vars(config), {"dtype": dtype}), variables, tokenizer

    def watching(self, lesson: Lesson) -> AbstractContextManager[None]:
        plain = self.debug or debugger.wants_nans()
        return debugger.plain_inference(lesson) if plain else nullcontext()


def template_of(model: str | Path) -> str:
    """The one that the run in this folder was trained with, if any."""
    command = read_first_command(Path(model), [Options])
    return command.flags.get("template", "") if command else ""
