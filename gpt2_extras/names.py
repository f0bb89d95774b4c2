"""The extras that jax_transformer and tpu_utils offer under their own names."""

from functools import partial, wraps
from inspect import signature
from typing import Any

from . import Lesson
from .model import model_folder, vocabulary
from .system import chips, console, hosts
from .text import corpus, tokenizer

_PLAIN = {
    "END_OF_TEXT": tokenizer.END_OF_TEXT,
    "Tokenizer": tokenizer.Tokenizer,
    "Corpus": corpus.Corpus,
    "load_tokenizer": vocabulary.load_tokenizer,
    "load_weights": model_folder.load_weights,
    "say": console.say_raw,
    "PEAK_FLOPS": chips.PEAK_FLOPS,
    "use_cpu_cores": chips.use_cpu_cores,
    "hasty_compiler": chips.hasty_compiler,
    "user_cache": hosts.user_cache,
    "initialize": hosts.initialize,
    "from_all_hosts": hosts.from_all_hosts,
    "broadcast": hosts.broadcast,
    "together": hosts.together,
    "stop_requests": hosts.stop_requests,
}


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
    return _PLAIN[name]
