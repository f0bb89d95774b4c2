"""Print a release's public names, arguments and flags as JSON. Run it with PYTHONPATH=CHECKOUT."""

import contextlib
import inspect
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import jax_transformer
import tpu_utils

_OURS = "jax_transformer", "tpu_utils", "gpt2_extras"


def _is_ours(thing: Any) -> bool:
    """Not what was imported from a library. Constants and aliases of types count."""
    if isinstance(thing, str | int | float | dict) or getattr(thing, "__args__", None):
        return True
    return str(getattr(thing, "__module__", "")).startswith(_OURS)


def _arguments(thing: Any) -> str:
    """As in "a b= *c=", where = marks a default, and * one that can only be named."""
    with contextlib.suppress(ValueError, TypeError):
        return " ".join(
            "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
            for p in inspect.signature(thing).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
    return ""


def _names(module: Any) -> Iterator[tuple[str, str]]:
    for name in getattr(module, "__all__", dir(module)):
        thing = getattr(module, name)
        if name[0] != "_" and _is_ours(thing):
            yield f"{module.__name__}.{name}", _arguments(thing)
            for part in dir(thing) if inspect.isclass(thing) else []:
                if part[0] != "_" and not hasattr(tuple, part) and not hasattr(Exception, part):
                    yield f"{module.__name__}.{name}.{part}", _arguments(getattr(thing, part))


def _flags(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.suppress(SystemExit):
        jax_transformer.main([command, "--help"])
    return " ".join(sorted(set(re.findall(r"(?m)^  (--[\w-]+)", said.getvalue()))))


def interface() -> dict[str, dict[str, str]]:
    return {
        "names": dict(_names(jax_transformer)) | dict(_names(tpu_utils)),
        "flags": {command: _flags(command) for command in ("train", "sample", "eval")},
    }


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1, sort_keys=True))
