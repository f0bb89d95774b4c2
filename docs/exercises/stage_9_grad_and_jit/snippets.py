"""A case of stage 9 is a few lines of Python, which the learner is shown if it fails."""

import ast
import random
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
from checker import probes

from . import answers, starter


@dataclass(frozen=True)
class Snippet:
    exercise: str
    source: str  # each line that is a bare expression is compared with the answer's
    shapes: dict[str, starter.Shape]  # of the random arrays that it can use

    def arrays(self) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: rng.normal(size=shape) for name, shape in self.shapes.items()}

    def __str__(self) -> str:
        made = [f"{name} = np.random.normal(size={shape})" for name, shape in self.shapes.items()]
        return "The case is:\n" + textwrap.indent("\n".join([*made, self.source]), "  ")


def _names(function: probes.Function) -> dict[str, Any]:
    """The operations and classes that this function uses, and the answers, made to use them too.
    So an exercise is tried with right ones all round it, on the tracers of the learner's file."""
    names = vars(answers) | sys.modules[function.__module__].apply.__globals__
    for name, answer in vars(answers).items():
        if isinstance(answer, FunctionType) and answer.__module__ == answers.__name__:
            names[name] = FunctionType(answer.__code__, names)
    return names


def _comparable(value: Any, names: dict[str, Any]) -> Any:
    if isinstance(value, names["Program"]):
        probes.insist(
            all(isinstance(step, names["Step"]) for step in value.steps)
            and all(isinstance(x, names["Tracer"]) for x in value.inputs)
            and all(isinstance(step.result, names["Tracer"]) for step in value.steps),
            "A Program has its inputs, its steps and its result, in that order. Each input is a "
            "Tracer, and each step is a Step(result, op, operands), whose result is a Tracer.",
        )
        return probes.Listing(value)
    if isinstance(value, tuple | list):
        return tuple(_comparable(part, names) for part in value)
    if isinstance(value, np.ndarray | np.generic | float | int):
        return np.where(np.isclose(value, 0, atol=1e-9), 0.0, value)  # what cancels leaves rounding
    return value


@np.errstate(all="ignore")
def results(function: probes.Function, snippet: Snippet) -> probes.Facts:
    """Run the snippet, with `function` as its exercise."""
    names = _names(function)
    names = names | snippet.arrays() | {snippet.exercise: function}
    found = probes.Facts()
    try:
        for line in ast.parse(snippet.source).body:
            text = ast.unparse(line)
            if text.startswith(("len(", "isinstance(")):
                found[text] = probes.Words(eval(text, names))
            elif isinstance(line, ast.Expr):
                found[text] = _comparable(eval(text, names), names)
            else:
                exec(text, names)
        probes.insist(not names["recorders"], "It leaves a recorder on. Use `with recording(...)`.")
    finally:
        names["recorders"].clear()
    return found


_FORMS = [
    *["{0} + {1}", "{0} * {1}", "{0} - {1}", "{0} @ {1}"] * 3,
    *["tanh({0})", "exp({0})", "log({0} ** 2 + 1)", "{0} / (2 + tanh({1}))", "({0} > 0) * {1}"],
    *["({0} > {1}) * {0}", "{0} * exp(0.5)"],
    *["{0}.sum(0)", "{0}.sum(-1, keepdims=True)", "{0}.max(-1)", "{0}.reshape(-1, 1)"],
    *["{0}.swapaxes(0, -1)", "3 * {0}", "{0} * np.arange(3.0)"],
]
_SHAPES = [(), (1,), (3,), (2, 1), (1, 3), (2, 3), (3, 3), (3, 2), (2, 1, 3), (2, 3, 3)]


def random_functions(count: int) -> Iterator[tuple[list[str], list[str], dict[str, starter.Shape]]]:
    """From the shortest: a function's lines, its variables, and the shapes of its x and y."""
    dice = random.Random(0)
    for index in range(count):
        shapes = {"x": dice.choice(_SHAPES), "y": dice.choice(_SHAPES)}
        values = Snippet("", "", shapes).arrays()
        lines: list[str] = []
        while len(lines) <= 6 * index // count:
            form, operands = dice.choice(_FORMS), dice.choices([*values, [*values][-1]], k=2)
            axes_needed = 2 if "@" in form else 1 if "{0}." in form else 0
            if min(values[name].ndim for name in operands) < axes_needed:
                continue
            with suppress(ValueError):  # the shapes do not fit
                value = eval(form.format(*operands), vars(starter), values)
                if abs(value).max() < 30:
                    name = "abcdeg"[len(lines)]
                    values[name] = value
                    lines.append(f"{name} = {form.format(*operands)}")
        yield lines, list(values), shapes
