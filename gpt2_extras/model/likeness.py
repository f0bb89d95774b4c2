"""Does this lesson compute what the one that trained a run did?

The source cannot tell, since a print or an upgrade changes it too. So each lesson is run on made-up
weights and tokens, and a save keeps the result. A large model is narrowed for this, to be quick.
"""

import ast
import json
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.random import RandomState

from .. import Config, Lesson, Variables
from ..system.files import reading
from .safetensors import read_notes

ROUNDING = 1e-3  # nats: far more than float32 differs by between machines
MISFITS = ValueError, TypeError, LookupError, AssertionError  # if an edit needs its own sizes


class Likeness(NamedTuple):
    """What a save keeps of the lesson that trained it."""

    file: str  # its name
    copy: str  # the name of its copy in the run's folder
    surprises: list[float]  # at 32 positions; none if the model cannot be narrowed
    loss: float


def copy_name(lesson: Lesson) -> str:
    return f"lesson-{zlib.crc32(lesson.source):08x}.py.txt"  # so named that nothing runs it


def narrow(config: Config) -> Config:
    return replace(config, n_embd=config.n_embd if config.n_embd <= 128 else 8 * config.n_head)


def made_up(lesson: Lesson, config: Config) -> tuple[Config, Variables]:
    """Weights with no zeros, and large enough that whatever the model does shows."""
    config = replace(config, dtype="float32", remat=False)
    return config, {  # NumPy never changes what RandomState draws
        path: 0.3 * RandomState(zlib.crc32(path.encode())).standard_normal(shape).astype("f")
        for path, shape in lesson.variable_shapes(config).items()
    }


def _probe(lesson: Lesson, config: Config) -> tuple:
    config, variables = made_up(lesson, replace(narrow(config), n_vocab=257))
    ids = RandomState(0).randint(257, size=min(config.n_ctx, 1024) + 1, dtype=np.int32)

    def measure(variables: Any, X_bt: Any, Y_bt: Any) -> Any:
        cx = lesson.VariableContext(config, variables)
        return jax.nn.log_softmax(lesson.transformer(cx, X_bt)[0]), lesson.loss(cx, X_bt, Y_bt)

    log_p_tv, loss = jax.device_get(jax.jit(measure)(variables, ids[None, :-1], ids[None, 1:]))
    loss = loss["loss"] if isinstance(loss, dict) else loss
    positions = np.linspace(0, len(ids) - 2, 32, dtype=int)
    return [round(-float(log_p_tv[t, ids[t + 1]]), 5) for t in positions], round(float(loss), 5)


def likeness_of(lesson: Lesson, config: Config) -> Likeness:
    found: tuple = [], 0.0
    with suppress(*MISFITS):
        found = _probe(lesson, config)
    return Likeness(lesson.file.name, copy_name(lesson), *found)


def read_likeness(weights: Path) -> Likeness | None:
    """None for a model from elsewhere, and for an early release's run."""
    if not (note := read_notes(weights).get("lesson")):
        return None
    with reading(weights):
        saved = json.loads(note)
        surprises = [float(number) for number in saved["surprises"]]
        return Likeness(str(saved["file"]), str(saved["copy"]), surprises, float(saved["loss"]))


def read_source(copy: Path) -> bytes:
    with suppress(OSError):
        return copy.read_bytes()
    return b""


def definitions(source: bytes) -> dict[str, Any]:
    """A lesson's functions and classes. It is parsed, and never run."""
    with suppress(SyntaxError, ValueError, RecursionError):
        return {node.name: node for node in ast.parse(source).body if hasattr(node, "name")}
    return {}


def measure_of(source: bytes) -> str:
    """What its `surprises` computes, without the docstring, the types or any print."""
    lines = getattr(definitions(source).get("surprises"), "body", [])
    return "".join(ast.dump(line) for line in lines if not isinstance(line, ast.Expr))


def _differ(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) != len(theirs) or not np.allclose(ours, theirs, 0, ROUNDING, equal_nan=True)


def difference(lesson: Lesson, config: Config, weights: Path, training: bool = False) -> str:
    """A warning, if this lesson has another model than the save, or in `training` another loss."""
    saved = read_likeness(weights)
    if saved is None or (lesson.source and saved.copy == copy_name(lesson)):
        return ""
    ours = likeness_of(lesson, config)
    trainer = f"the {saved.file} that trained {weights.parent}"
    kept = weights.parent / Path(saved.copy).name
    copy = f"; a copy of that file is {kept}" if kept.is_file() else ""
    if _differ(ours.surprises, saved.surprises):
        return f"{ours.file} computes another model than {trainer}, so results will differ{copy}"
    measures = measure_of(lesson.source), measure_of(read_source(kept))
    if all(measures) and measures[0] != measures[1]:
        return f"{ours.file} has another `surprises` than {trainer}, so scores may differ{copy}"
    if training and _differ([ours.loss], [saved.loss]):
        return f"{ours.file} trains on another loss than {trainer}{copy}"
    if not ours.surprises and ours.copy != saved.copy:
        return f"{ours.file} is not {trainer}, and their models could not be compared{copy}"
    return ""
