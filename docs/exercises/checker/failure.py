"""A function's result in one case, beside the right one: all that the diagnoses start from."""

import re
import time
from bdb import BdbQuit
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from jax.sharding import Mesh

from . import probes
from .course import Case, Exercise
from .differences import Part, compared
from .probes import Function, leaves

_PATIENCE = 1.5  # seconds of CPU for trying other inputs
_SIZES = {
    "b": "the number of rows in the batch",
    "t": "the number of positions",
    "h": "the number of heads",
    "k": "the width of a head",
    "d": "the width d",
    "v": "the size of the vocabulary",
}
Known = dict[str, float]  # a number of this case, under the words for it


class Inconclusive(Exception):
    """A wrong function has raised an error, or has taken too long. Any other error is our bug."""


def attempt(call: Callable, *args: Any) -> Any:
    """Call something that runs a wrong function: the learner's, or an answer with a slip."""
    try:
        return call(*args)
    except BdbQuit:
        raise
    except Exception as error:
        raise Inconclusive from error


def quickly(case: Case) -> Function:
    """Without jit, shard_map compiles each operation for all the devices, and takes seconds."""
    has_mesh = any(isinstance(arg, Mesh) for arg in case.args)
    return probes.jitted if has_mesh and case.probe is probes.plain else case.probe


@cache
def right_result(exercise: Exercise, index: int, tiny: bool = False) -> Any:
    case = exercise.cases(tiny)[index]
    return case.right(*case.args) if case.right else quickly(case)(exercise.answer, *case.args)


def letters_of(name: str, value: Any) -> str:
    """Those of an argument's axes, if its name ends in them."""
    letters = name.partition("_")[2]
    return letters if isinstance(value, np.ndarray) and len(letters) == value.ndim else ""


def sizes_of(exercise: Exercise, case: Case) -> dict[str, int]:
    """The length of each axis, by its letter, and the number of devices."""
    sizes = {
        letter: arg.shape[axis]
        for name, arg in zip(exercise.parameters, case.args, strict=False)
        for axis, letter in enumerate(letters_of(name, arg))
        if letter.isalpha()
    }
    meshes = [arg for arg in case.args if isinstance(arg, Mesh)]
    return sizes | {"the number of devices": meshes[0].size} if meshes else sizes


@dataclass
class Failure:
    """Of a function that gave `yours` in the case of this index, and passed those before it."""

    exercise: Exercise
    function: Function
    index: int
    yours: Any
    path: str  # of the learner's file

    @property
    def case(self) -> Case:
        return self.exercise.cases()[self.index]

    def compared(self, yours: Any, right: Any, case: Case) -> list[Part]:
        def named(found: re.Match) -> str:
            return self.exercise.parameters[int(found[1])]

        parts = compared(self.exercise.returns, yours, right, case.tolerance)
        return [part._replace(name=re.sub(r"args\[(\d+)\]", named, part.name)) for part in parts]

    @cached_property
    def parts(self) -> list[Part]:
        return self.compared(self.yours, right_result(self.exercise, self.index), self.case)

    @cached_property
    def wrong(self) -> list[Part]:
        return [part for part in self.parts if part.is_wrong]

    @cached_property
    def inputs(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, arg in zip(self.exercise.parameters, self.case.args, strict=False):
            found |= leaves(arg, name)
        return found

    @cached_property
    def known(self) -> Known:
        """The numbers by which a result may be off."""
        sizes = sizes_of(self.exercise, self.case)
        known: Known = {_SIZES[letter]: n for letter, n in sizes.items() if letter in _SIZES}
        if "d" in sizes:
            known["d / (d - 1)"] = sizes["d"] / max(1, sizes["d"] - 1)
        if {"b", "t"} <= set(sizes):
            known["the rows times the positions"] = sizes["b"] * sizes["t"]
        for name, value in self.inputs.items():
            if isinstance(value, Mesh):
                known["the number of devices"] = value.size
            elif type(value) in (int, float) and "[" not in name:
                known[f"`{name}`"] = value
        return self.case.known | known

    @cached_property
    def _deadline(self) -> float:
        return time.process_time() + _PATIENCE

    def be_patient(self) -> None:
        if time.process_time() > self._deadline:
            raise Inconclusive
