"""The extras that jax_transformer and tpu_utils offer under their own names."""

from functools import partial, wraps
from inspect import signature
from typing import Any

from . import Lesson
from .model import model_folder, vocabulary
from .system import chips, console, hosts, joining, stopping
from .text import corpus, tokenizer

_HOMES = tokenizer, corpus, vocabulary, model_folder, chips, hosts, joining, stopping


def _for_lesson(function: Any, asker: dict[str, Any]) -> Any:
    """`function` with the asker as its lesson, and under the asker's name, as pickle needs."""

    @wraps(function)
    def bound(*args: Any, **kwargs: Any) -> Any:
        return function(Lesson(asker), *args, **kwargs)

    bound.__module__ = asker.get("__name__", __name__)
    vars(bound)["__signature__"] = signature(partial(function, None))
    return asker.setdefault(function.__name__, bound)


def find(name: str, asker: dict[str, Any]) -> Any:
    """The extra called `name`, for the module whose globals are `asker`."""
    if name in ("load_model", "save_model"):
        return _for_lesson(getattr(model_folder, name), asker)
    if name == "say":
        return console.say_raw
    return next(getattr(home, name) for home in _HOMES if hasattr(home, name))
