"""The extras that jax_transformer and tpu_utils offer under their own names."""

from functools import partial, update_wrapper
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
    "save_model": model_folder.save_model,
    "say": console.say,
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


def find(name: str, asker: dict[str, Any]) -> Any:
    """The extra called `name`, for the module whose globals are `asker`."""
    if name != "load_model":
        return _PLAIN[name]
    bound: Any = partial(model_folder.load_model, Lesson(asker))  # it makes the asker's own Config
    bound.__signature__ = signature(bound)
    return update_wrapper(bound, model_folder.load_model)
