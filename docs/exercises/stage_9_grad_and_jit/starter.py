"""Stage 9: write jit and grad. Replace each `raise NotImplementedError`, and check as you go:

    python docs/exercises/check.py my_jax.py

This file needs only NumPy. jit and grad begin with the same trick. They call your function on
tracers, which have a shape and no numbers, and write down all that it does to them. For
`lambda x: exp(x) * x`, and an x of the shape (3,), that record is:

    { lambda a:[3]. let
        b:[3] = exp a
        c:[3] = multiply b a
      in c }

JAX calls it a jaxpr, and here it is a `Program`. It is plain data, so other code can read it: jit
keeps it and runs it again, grad walks it backward, and a compiler rewrites it.

Read the next two sections, which you are given, and then do the six exercises. Below them is a
GPT-2, which your functions will train. To try things by hand, use `python -i my_jax.py`.

Read next: https://docs.jax.dev/en/latest/autodidax.html, which builds much more of JAX.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

# ---- Given: twelve operations, and a way to listen to them ---------------------------------------

Value = Any  # an array, a number or a Tracer. `np.shape(value)` works on all three.
Shape = tuple[int, ...]

OPERATIONS: dict[str, Callable] = {
    "add": np.add,
    "multiply": np.multiply,
    "matmul": np.matmul,  # of arrays that have at least two axes
    "greater": lambda x, y: np.greater(x, y) * 1.0,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    # The second operand of these is a setting, and never a tracer.
    "power": np.power,
    "reshape": np.reshape,
    "transpose": np.transpose,
    "sum": lambda x, axes: np.sum(x, axes, keepdims=True),
    "max": lambda x, axes: np.max(x, axes, keepdims=True),
}
recorders: list[Callable] = []


def apply(op: str, *operands: Value) -> Value:
    """Compute an operation, such as apply("add", x, y). During a recording, only record it."""
    if recorders:
        return recorders[-1](op, operands)
    return OPERATIONS[op](*operands)


@contextmanager
def recording(record: Callable) -> Iterator[None]:
    """Within `with recording(record):`, `apply` returns `record(op, operands)`."""
    recorders.append(record)
    try:
        yield
    finally:
        recorders.pop()


def result_shape(op: str, operands: Sequence[Value]) -> Shape:
    """JAX has a rule for each operation. We simply try it, with ones in place of the tracers."""
    if op in ("power", "reshape", "transpose", "sum", "max") and isinstance(operands[1], Tracer):
        raise TypeError(f"the second operand of {op} must be a constant")
    if op == "matmul" and min(np.ndim(x) for x in operands) < 2:
        raise TypeError("matmul needs two axes in each operand: reshape a vector to (n, 1)")
    stand_ins = [np.ones(x.shape) if isinstance(x, Tracer) else x for x in operands]
    return np.shape(OPERATIONS[op](*stand_ins))


# Use these three in place of NumPy's, which cannot take a tracer.


def exp(x: Value) -> Value:
    return apply("exp", x)


def log(x: Value) -> Value:
    return apply("log", x)


def tanh(x: Value) -> Value:
    return apply("tanh", x)


class Tracer:
    """It stands for an array, and has a few of NumPy's operators and methods. All end in `apply`.
    A tracer equals only itself, so it can be the key of a dict, which an array cannot."""

    def __init__(self, shape: Shape) -> None:
        self.shape = tuple(shape)
        self.ndim = len(shape)

    def __repr__(self) -> str:
        return f"Tracer({self.shape})"

    def __bool__(self) -> bool:
        raise TypeError("a tracer has no numbers, so `if`, `and` and `or` cannot ask about it")

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a tracer has no numbers, so NumPy cannot make an array of it")

    def __eq__(self, other: object) -> bool:
        if recorders and not isinstance(other, Tracer):
            raise TypeError("a tracer has no numbers, so `==` and `in` cannot compare it with one")
        return self is other

    __hash__ = object.__hash__
    __array_ufunc__ = None  # for `array + tracer`, NumPy then leaves the work to our __radd__

    def __add__(self, other: Value) -> Value:
        return apply("add", self, other)

    def __mul__(self, other: Value) -> Value:
        return apply("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self * -1

    def __sub__(self, other: Value) -> Value:
        return self + other * -1

    def __rsub__(self, other: Value) -> Value:
        return -self + other

    def __pow__(self, exponent: float) -> Value:
        return apply("power", self, exponent)

    def __truediv__(self, other: Value) -> Value:
        return self * other**-1.0

    def __rtruediv__(self, other: Value) -> Value:
        return self**-1.0 * other

    def __gt__(self, other: Value) -> Value:
        return apply("greater", self, other)

    def __lt__(self, other: Value) -> Value:
        return apply("greater", other, self)

    def __matmul__(self, other: Value) -> Value:
        return apply("matmul", self, other)

    def __rmatmul__(self, other: Value) -> Value:
        return apply("matmul", other, self)

    def reshape(self, *shape: Any, order: str = "C") -> Value:
        assert order == "C"  # np.reshape passes this on, and np.sum passes `out`
        return apply("reshape", self, shape[0] if len(shape) == 1 else shape)

    def swapaxes(self, one: int, other: int) -> Value:
        order = list(range(self.ndim))
        order[one], order[other] = order[other], order[one]
        return apply("transpose", self, tuple(order))

    def sum(self, axis: Any = None, keepdims: bool = False, out: None = None) -> Value:
        return self._reduce("sum", axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False, out: None = None) -> Value:
        return self._reduce("max", axis, keepdims)

    def _reduce(self, op: str, axis: Any, keepdims: bool) -> Value:
        kept = apply(op, self, axis)
        return kept if keepdims else kept.reshape(np.zeros(self.shape).sum(axis).shape)


# ---- Given: a record, and the gradient of each operation -----------------------------------------


class Step(NamedTuple):
    """One line of a record: `result = op(*operands)`."""

    result: Tracer
    op: str
    operands: tuple[Value, ...]


class Program(NamedTuple):
    """A record. Its own tracers are its inputs and the results of its steps. They are like the
    names of variables. Any other operand or result is a constant, and stands for itself. An array
    among those is not copied, so do not change it afterwards."""

    inputs: list[Tracer]
    steps: list[Step]
    result: Any  # a value, or a tuple of values and of such tuples: see `each`

    def __str__(self) -> str:
        own = [*self.inputs, *(step.result for step in self.steps)]
        names = {x: chr(ord("a") + i) if i < 26 else f"v{i}" for i, x in enumerate(own)}

        def use(x: Value) -> str:
            if isinstance(x, Tracer):
                return names.get(x, "?")  # the ? is a tracer that this record does not make
            return f"array{list(x.shape)}" if isinstance(x, np.ndarray) else str(x)

        def make(x: Tracer) -> str:
            return f"{names[x]}:{list(x.shape)}".replace(" ", "")

        lines = ["{ lambda " + " ".join(map(make, self.inputs)) + ". let"]
        for result, op, operands in self.steps:
            lines.append(f"    {make(result)} = {op} " + " ".join(map(use, operands)))
        return "\n".join([*lines, f"  in {each(use, self.result)} }}".replace("'", "")])


def each(function: Callable, result: Any) -> Any:
    """Apply `function` to one value, or to each in a tuple, list or dict, as jax.tree.map does."""
    if isinstance(result, tuple | list):
        return type(result)(each(function, value) for value in result)
    if isinstance(result, dict):
        return {key: each(function, value) for key, value in result.items()}
    return function(result)


def _transpose_rule(G: Value, result: Value, x: Value, order: Any) -> tuple:
    undone = np.argsort(np.mod(order, len(order)))
    return (apply("transpose", G, tuple(undone.tolist())),)


def _max_rule(G: Value, top: Value, x: Value, axes: Any) -> tuple:
    is_top = 1 - apply("greater", top, x)
    return (G * is_top / apply("sum", is_top, axes),)  # in a tie, the largest entries share it


# A value's gradient says how the loss changes with that value. If G is the gradient of a step's
# result, RULES[op](G, result, *operands) gives the gradients of its operands, as a tuple in their
# order. The tuple is shorter where the last operands have no gradient.
# If NumPy has broadcast an operand, its gradient still has the larger shape.
RULES: dict[str, Callable] = {
    "add": lambda G, result, x, y: (G, G),
    "multiply": lambda G, result, x, y: (G * y, G * x),
    "matmul": lambda G, result, x, y: (G @ y.swapaxes(-1, -2), x.swapaxes(-1, -2) @ G),
    "greater": lambda G, result, x, y: (),
    "exp": lambda G, result, x: (G * result,),
    "log": lambda G, result, x: (G / x,),
    "tanh": lambda G, result, x: (G * (1 - result * result),),
    "power": lambda G, result, x, n: (G * n * x ** (n - 1),),
    "reshape": lambda G, result, x, shape: (apply("reshape", G, np.shape(x)),),
    "transpose": _transpose_rule,
    "sum": lambda G, result, x, axes: (G * np.ones(np.shape(x)),),
    "max": _max_rule,
}

# ---- Yours ---------------------------------------------------------------------------------------


def trace(function: Callable, args: Sequence[Value]) -> Program:
    """Call `function` once, with a new tracer for each of `args`, and return the record.

    Only the shapes of `args` matter. They may be arrays, numbers, or the tracers of another trace.
    Write a `record(op, operands)`, and make the call `with recording(record):`. For every
    operation, even one on constants alone, `record` makes a tracer for the result, notes a Step,
    and returns that tracer. The program's result is whatever `function` returns.

    Try `print(trace(lambda x: (x * x).sum(), [np.ones(3)]))`.
    """
    raise NotImplementedError


def run(program: Program, args: Sequence[Value]) -> Any:
    """What the recorded function would return for `args`: a value, or a tuple of values.

    Do each step with `apply`. Then `args` may be tracers too, and another trace can record the run.
    A constant can be an operand or a result. A tracer that is not the program's own comes from a
    trace further out, and is a constant here. Leave the program as it is.
    """
    raise NotImplementedError


def jit(function: Callable) -> Callable:
    """A function that gives what `function` gives, and takes the same arguments, by position.

    Those may be arrays, numbers or tracers. The first time that they have certain shapes, it traces
    `function`, and keeps the record. Every call runs the record for its shapes, so `function` is
    called just once for each. JAX also compiles the record, which is where its speed comes from.

    Then try it on a function that prints, and on one that has `if x > 0`.
    """
    raise NotImplementedError


def unbroadcast(G: Value, shape: Shape) -> Value:
    """An array of this `shape` was broadcast, and G is the copy's gradient. Return the original's.

    NumPy lines shapes up from their last axes. It adds any axes that are missing in front, and
    repeats an axis of length 1. An entry that was used in many places gets the sum of their
    gradients. So for a G of the shape (2, 3, 4), `shape` might be (4,), (3, 1) or ().

    G may be a tracer, so keep to `.shape`, `.ndim`, `.sum` and `.reshape`.
    """
    raise NotImplementedError


def grad(function: Callable) -> Callable:
    """`function` returns one number. Return a function of the same arguments, which gives a tuple:
    the gradient of each argument, in that argument's shape. An unused one gets zeros.

    At each call, trace `function`, and run the record, but keep the value of every step. The
    gradient of the result is `np.ones(())`. Then walk the steps from the last to the first. RULES,
    given the values of a step's result and operands, passes its gradient on to those operands. A
    value that is used twice gets the sum of both. A step that the result does not depend on has no
    gradient to pass.

    Raise a TypeError if the result is a tuple, or has any shape but (). So a second derivative is
    `grad(lambda x: grad(f)(x)[0])`. There, and in `jit(grad(f))`, the values are tracers. A record
    can be thousands of steps deep, which is too deep for recursion.
    """
    raise NotImplementedError


def prune(program: Program) -> Program:
    """A new program, with only the steps that the result needs, in their order.

    It keeps all the inputs, so it is called as before. As in `run`, a constant can be an operand or
    a result. Leave the old program as it is, and use no recursion. Compilers call this pass dead
    code elimination. It is why, under jit, a value that you compute and never use costs nothing.
    """
    raise NotImplementedError


# ---- Given: GPT-2, in those twelve operations ----------------------------------------------------
# None of them indexes an array. But a product with a matrix of zeros and ones picks rows or
# columns, so a token comes as a row of zeros with a single 1, and so does its target.
# In a name, b is the batch, t a position, d the width, v the vocabulary, h a head and k its width.


def _norm(X_btd: Value, weights: Iterator[Value]) -> Value:
    D = X_btd.shape[-1]
    centred_btd = X_btd - X_btd.sum(-1, keepdims=True) / D
    variance_bt1 = (centred_btd * centred_btd).sum(-1, keepdims=True) / D
    return centred_btd * (variance_bt1 + 1e-5) ** -0.5 * next(weights) + next(weights)


def _dense(X: Value, weights: Iterator[Value]) -> Value:
    return X @ next(weights) + next(weights)


def _gelu(X: Value) -> Value:
    return 0.5 * X * (1 + tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X * X * X)))


def _log_softmax(X: Value) -> Value:
    X = X - X.max(-1, keepdims=True)
    return X - log(exp(X).sum(-1, keepdims=True))


def _attn(X_btd: Value, weights: Iterator[Value]) -> Value:
    B, T, D = X_btd.shape
    H = 4
    all_three = _dense(X_btd, weights)
    thirds = [all_three @ columns for columns in np.split(np.eye(3 * D), 3, axis=1)]
    Q_bhtk, K_bhtk, V_bhtk = (A_btd.reshape(B, T, H, -1).swapaxes(1, 2) for A_btd in thirds)
    future_tt = np.triu(np.ones((T, T)), 1)
    scores_bhtt = Q_bhtk @ K_bhtk.swapaxes(2, 3) / math.sqrt(D / H) - 1e9 * future_tt
    A_bhtk = exp(_log_softmax(scores_bhtt)) @ V_bhtk
    return _dense(A_bhtk.swapaxes(1, 2).reshape(B, T, D), weights)


def loss(X_btv: Value, Y_btv: Value, token_vd: Value, position_td: Value, *others: Value) -> Value:
    """Of a GPT-2 with two blocks. Its weights come in the order in which they are used."""
    weights = iter(others)
    X_btd = X_btv @ token_vd + position_td
    for _ in range(2):
        X_btd = X_btd + _attn(_norm(X_btd, weights), weights)
        X_btd = X_btd + _dense(_gelu(_dense(_norm(X_btd, weights), weights)), weights)
    logits_btv = _norm(X_btd, weights) @ token_vd.swapaxes(0, 1)
    B, T, _ = logits_btv.shape
    return -(_log_softmax(logits_btv) * Y_btv).sum() / (B * T)
