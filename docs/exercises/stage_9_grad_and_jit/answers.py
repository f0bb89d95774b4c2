"""Plain answers to stage 9, to read after you have written your own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stage_9_grad_and_jit.starter import (
    RULES,
    Program,
    Shape,
    Step,
    Tracer,
    Value,
    apply,
    each,
    loss,  # noqa: F401  (for the ending)
    recording,
    result_shape,
    tanh,  # noqa: F401
)


def trace(function: Callable, args: Sequence[Value]) -> Program:
    inputs = [Tracer(np.shape(arg)) for arg in args]
    steps = []

    def record(op: str, operands: tuple) -> Tracer:
        tracer = Tracer(result_shape(op, operands))
        steps.append(Step(tracer, op, operands))
        return tracer

    with recording(record):
        result = function(*inputs)
    return Program(inputs, steps, result)


def value_of(values: dict[Tracer, Value], x: Value) -> Value:
    """A constant stands for itself."""
    return values.get(x, x) if isinstance(x, Tracer) else x


def all_values(program: Program, args: Sequence[Value]) -> dict[Tracer, Value]:
    values = dict(zip(program.inputs, args, strict=True))
    for step in program.steps:
        operands = [value_of(values, x) for x in step.operands]
        values[step.result] = apply(step.op, *operands)
    return values


def run(program: Program, args: Sequence[Value]) -> Any:
    values = all_values(program, args)
    return each(partial(value_of, values), program.result)


def jit(function: Callable) -> Callable:
    programs = {}

    def jitted(*args: Value) -> Any:
        shapes = tuple(np.shape(arg) for arg in args)
        if shapes not in programs:
            programs[shapes] = trace(function, args)
        return run(programs[shapes], args)

    return jitted


def unbroadcast(G: Value, shape: Shape) -> Value:
    if G.shape == shape:
        return G
    lined_up = (1,) * (G.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(lined_up) if length == 1)
    return G.sum(axes, keepdims=True).reshape(shape)


def grad(function: Callable) -> Callable:
    def gradients(*args: Value) -> tuple:
        program = trace(function, args)
        if isinstance(program.result, tuple) or np.shape(program.result) != ():
            raise TypeError("a gradient is that of one number")
        values = all_values(program, args)
        grads: dict[Tracer, Value] = {}

        def pass_to(x: Value, G: Value) -> None:
            if isinstance(x, Tracer):
                G = unbroadcast(G, x.shape)
                grads[x] = grads[x] + G if x in grads else G

        pass_to(program.result, np.ones(()))
        for step in reversed(program.steps):
            if step.result in grads:
                operands = [value_of(values, x) for x in step.operands]
                passed = RULES[step.op](grads[step.result], values[step.result], *operands)
                for x, G in zip(step.operands, passed, strict=False):
                    pass_to(x, G)
        return tuple(grads.get(x, np.zeros(x.shape)) for x in program.inputs)

    return gradients


def prune(program: Program) -> Program:
    needed = set()

    def need(x: Value) -> None:
        if isinstance(x, Tracer):
            needed.add(x)

    each(need, program.result)
    for step in reversed(program.steps):
        if step.result in needed:
            each(need, step.operands)
    steps = [step for step in program.steps if step.result in needed]
    return Program(program.inputs, steps, program.result)
