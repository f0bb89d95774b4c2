"""The exercises of stage 9, and the snippets in which each is tried."""

import itertools
import random
from collections.abc import Iterator
from functools import partial

from checker import probes
from checker.course import Case

from .snippets import Snippet, random_functions, results
from .starter import Shape

_NAMES = "trace", "run", "jit", "unbroadcast", "grad", "prune"
STAGES = {9: ("grad and jit", dict.fromkeys(_NAMES, "result"))}
_SHAPES: dict[str, Shape] = {"x": (3,), "y": (3,), "column": (2, 1), "A": (2, 3), "W": (3, 4)}
_BY_HAND = "The simpler cases are right, so work this one by hand."
_DEEP = "def f(x):\n    for _ in range(1100):\n        x = x * 1.001\n    return x.sum()\n"
_DOUBLING = "def f(x):\n    for _ in range(40):\n        x = x + x\n    return x.sum()\n"
_RESULTS = ["{0}", "{1}", "{0}, {1}", "({0},)", "{1}, ({0}, 1.5)", "(({0},), ({1},))", "1.5, {0}"]
_FOREIGN = "A tracer that is not the program's own is a constant, and stands for itself."


def _in_time(function: probes.Function, snippet: Snippet) -> probes.Facts:
    return probes.in_time(results, function, snippet)


def _case(name: str, when: str, source: str, look: str = "", **shapes: Shape) -> Case:
    """Statements are set apart by "; ". Unless shapes are given, it has those of _SHAPES."""
    source = source.replace("; ", "\n")
    used = compile(source, "", "exec").co_names
    snippet = Snippet(name, source, shapes or {x: _SHAPES[x] for x in _SHAPES if x in used})
    probe = results if _DEEP in source else _in_time  # a slow way is still a right one
    return Case(when, [snippet], probe, look=look, shown=str(snippet))


def _random_cases(name: str, ask: str, returns: list[str]) -> Iterator[Case]:
    """In each of `returns`, {0} is the function's last variable, and {1} is any."""
    dice = random.Random(0)
    for lines, variables, shapes in random_functions(300):
        result = dice.choice(returns).format(variables[-1], dice.choice(variables))
        source = "\n    ".join(["def f(x, y):", *lines, f"return {result}"])
        yield _case(name, "for another function", f"{source}\n{ask}", _BY_HAND, **shapes)


class Cases:
    """Each case adds one thing to those before it, so the first that fails shows the cause."""

    def __init__(self, tiny: bool) -> None:
        """They are all tiny."""

    def trace(self) -> Iterator[Case]:
        case = partial(_case, "trace")
        yield case("", "trace(lambda x: exp(x), [x])")
        look = "`record` must return the very tracer that is the step's result."
        yield case("for two steps", "trace(lambda x: exp(x) * x, [x])", look)
        look = "A result need not have an operand's shape. `result_shape` gives it."
        yield case("where shapes change", "trace(lambda x, c: (x + c).sum(0), [x, column])", look)
        look = "Each argument gets a tracer of its own, since a later call may give other arrays."
        yield case("for one array given twice", "trace(lambda x, y: x * y, [x, x])", look)
        look = "A constant stays among the step's operands, as it is."
        yield case("for constants", "trace(lambda x: 2 * x + np.ones(3), [x])", look)
        look = "Every operation gets a step."
        yield case("for an operation on constants", "trace(lambda x: x * exp(2.0), [x])", look)
        look = "The program's result is just what the function returns, whatever that is."
        for result in "(exp(x), tanh(x))[0]", "x", "(exp(x), x, 1.5)", "(x,)", "1.5":
            yield case("for another result", f"trace(lambda x: {result}, [x])", look)
        yield case("for a plain number", "trace(lambda x: x * x, [3.0])")
        source = "calls = []; program = trace(lambda x: calls.append(x) or x, [x]); len(calls)"
        yield case("", source, "Call the function just once.")
        source = "def f(x):\n    y = exp(x)\n    inner.append(trace(tanh, [y]))\n    return y * x"
        look = "Each trace has its own steps and its own new tracers, even inside another trace."
        yield case("inside another", f"inner = []; {source}; trace(f, [x]); inner[0]", look)
        source = "def f(x):\n    inner.append(trace(lambda y: y * x, [x]))\n    return x"
        look = "An argument that is already a tracer gets a new one too."
        yield case("inside another", f"inner = []; {source}; trace(f, [x]); inner[0]", look)
        source = "try:\n    trace(lambda x: 1 if x > 0 else 0, [x]); except TypeError:\n    pass"
        yield case("for a function that raises an error", source)
        yield from _random_cases("trace", "trace(f, [x, y])", _RESULTS)

    def run(self) -> Iterator[Case]:
        def case(when: str, function: str, args: str, look: str = "") -> Case:
            source = f"program = trace(lambda {function}, [{args}]); run(program, [{args}])"
            return _case("run", when, source, look)

        yield case("", "x: exp(x)", "x", "The result is a tracer, so look up its value.")
        look = "Look at the order of the arguments and of the operands."
        yield case("for two steps", "A, W: tanh(A @ W)", "A, W", look)
        yield case("for two arguments", "x, y: exp(x) * y * x", "x, y", look)
        look = "An operand that is no tracer stands for itself."
        yield case("for constants", "A: (2 * A + np.ones(3)).sum((0, 1))", "A", look)
        look = "Give the value of `program.result`, which need not be that of the last step."
        yield case("for an earlier result", "x: (exp(x), tanh(x))[0]", "x", look)
        yield case("for no steps", "x: x", "x", look)
        look = "A tuple of results gives a tuple of values, and `each` makes that."
        yield case("for a tuple", "x: (exp(x), tanh(x))", "x", look)
        kept = "A value can be both an operand and a result."
        yield case("for a result that a step has used", "x: (exp(x), x)[1]", "x", kept)
        late = "Run every step, wherever the results are made."
        yield case("for results in another order", "x: (exp(x), tanh(x))[::-1]", "x", late)
        yield case("for a tuple of one", "x: (exp(x),)", "x", look)
        yield case("for a tuple in a tuple", "x: (x, (exp(x), x))", "x", look)
        look = "A result that is no tracer stands for itself."
        yield case("for a constant result", "x: (x, 1.5, np.ones(2))", "x", look)
        program = "program = trace(lambda x: exp(x) * x, [x])"
        look = "A run must leave nothing behind, in the program or in its tracers."
        source = f"{program}; run(program, [x]); run(program, [y]); program"
        yield _case("run", "the second time", source, look)
        source = f"{program}; outer = trace(lambda y: run(program, [y]), [y]); run(outer, [y])"
        yield _case("run", "on tracers", source, "Do each step with `apply`.")
        source = "program = trace(lambda: exp(1.0), []); trace(lambda: run(program, []), [])"
        yield _case("run", "for a step on constants", source, "Do each step with `apply`.")
        source = "def f(x):\n    return run(trace(lambda y: (x * y, x), [x]), [x + 1])"
        source += "; run(trace(f, [x]), [x])"
        yield _case("run", "with a tracer from further out", source, _FOREIGN)
        source = "inner = []; f = lambda x: inner.append(trace(lambda: x, [])) or x"
        source += "; _ = run(trace(f, [x]), [x]); isinstance(run(inner[0], []), Tracer)"
        yield _case("run", "after another run", source, "Each run begins with no values.")
        yield _case("run", "for a long record", _DEEP + "run(trace(f, [x]), [x])")
        ask = "run(trace(f, [x, y]), [x, y])"
        yield from _random_cases("run", ask, _RESULTS)

    def jit(self) -> Iterator[Case]:
        case = partial(_case, "jit")
        yield case("", "jit(lambda x: exp(x) * x)(x)", "It should give the result of the run.")
        look = "Keep the record, and not the result: each call has its own numbers."
        yield case("the second time", "fast = jit(tanh); fast(x); fast(y)", look)
        look = "Each function needs records of its own."
        yield case("for two functions", "jit(tanh)(x); jit(exp)(x)", look)
        source = "times = lambda c: lambda x: c * x; jit(times(2))(x); jit(times(3))(x)"
        yield case("for two functions of one source", source, look)
        counted = "calls = []\ndef f(x, y):\n    calls.append(1)\n    return x * y * sum(x.shape)"
        for when, calls, look in [
            ("for the same arrays", "(x, y) (x, y)", "A second call should only run the record."),
            ("for the same shapes", "(x, y) (y, x)", "Only the shapes choose the record."),
            ("for a new shape", "(x, y) (A, y)", "A new shape needs a new record."),
            ("for a new shape", "(x, y) (x, A)", "The shapes of all the arguments count."),
            ("for plain numbers", "(x, 2.0) (x, 3.0)", "A number is traced like any array."),
            ("for a new shape", "(A, 2.0) (A.T, 2.0)", "The whole shape counts, and not the size."),
            ("for swapped shapes", "(x, A) (A, x)", "Each shape belongs to its argument."),
            ("for other shapes", "(x, 2.0) (2.0, x)", "Keep each argument's shape apart."),
            ("for an old shape", "(x, y) (A, y) (y, x)", "Keep every record, not only the last."),
            ("for integers", "(x, y) (np.arange(3), y)", "Here only shapes count, and not dtypes."),
            ("for a number and an array", "(x, 2.0) (x, np.array(3.0))", "Both have the shape ()."),
        ]:
            made = "".join(f"; fast({args})" for args in calls[1:-1].split(") ("))
            yield case(when, f"{counted}; fast = jit(f){made}; len(calls)", look)
        source = f"{counted}; fast = jit(f); _ = [fast(np.ones(n % 130), 2.0) for n in range(260)]"
        yield case("for many shapes", f"{source}; len(calls)", "Keep every record.")
        source = "seen = []; _ = jit(lambda x: seen.append(x) or x)(x)"
        source += "; len([x for x in seen if not isinstance(x, Tracer)])"
        yield case("", source, "The function should get tracers, and never the arrays themselves.")
        look = "The arguments may be tracers."
        yield case("inside another", "jit(lambda x: jit(tanh)(x) * x)(x)", look)
        source = f"{counted}; fast = jit(f); _ = fast(x, y); _ = trace(fast, [x, y]); len(calls)"
        yield case("for tracers", source, "They too use the record for their shapes.")
        ask = "fast = jit(f); fast(x, y); fast(x / 2, y / 2)"
        yield from _random_cases("jit", ask, _RESULTS)

    def unbroadcast(self) -> Iterator[Case]:
        ones = "An axis of length 1 was repeated, so sum over it, and keep it."
        for when, full, shape, look in [
            ("", (2, 3), (3,), "The axis in front was added, so sum over it."),
            ("where nothing was broadcast", (2, 3), (2, 3), "G is then right as it is."),
            ("for an axis of length 1", (2, 3), (2, 1), ones),
            ("for two new axes", (2, 3, 4), (4,), "Sum over all the axes that were added."),
            ("for two axes of length 1", (2, 3, 4), (1, 3, 1), ones),
            ("for both kinds", (2, 3, 4), (3, 1), "Line the shapes up from their last axes."),
            ("for equal lengths", (3, 3), (3,), "It is the first axis that was added."),
            ("for a number", (2, 3), (), "Every axis was added."),
            ("for an empty axis", (0, 3), (1, 3), "An axis of length 1 can be repeated 0 times."),
        ]:
            yield _case("unbroadcast", when, f"unbroadcast(G, {shape})", look, G=full)
        for ndim in range(4):
            for full in itertools.product([1, 2, 3], repeat=ndim):
                choices = [{1, length} for length in full]
                for first in range(ndim + 1):
                    for shape in itertools.product(*choices[first:]):
                        source = f"unbroadcast(G, {shape})"
                        yield _case("unbroadcast", "for other shapes", source, _BY_HAND, G=full)
        for shape in (3, 1), (2, 3, 4), ():
            source = f"run(trace(lambda G: unbroadcast(G, {shape}), [G]), [G])"
            yield _case("unbroadcast", "on a tracer", source, G=(2, 3, 4))

    def grad(self) -> Iterator[Case]:
        def case(when: str, function: str, args: str, look: str = "") -> Case:
            return _case("grad", when, f"f = lambda {function}; grad(f)({args})", look)

        look = "It should give a tuple, even for one argument."
        yield case("", "x: exp(x)", "np.array(2.0)", look)
        look = "Walk from the last step to the first, and give each rule its own step's gradient."
        yield case("for two steps", "x: tanh(log(x))", "np.array(2.0)", look)
        look = "Each operand gets its own one of the rule's gradients."
        yield case("for two arguments", "x, y: (x * y).sum()", "x, y", look)
        look = "Only tracers get a gradient. The rule still needs the constants."
        yield case("for constants", "x: (np.arange(3.0) * x**3).sum()", "x", look)
        look = "A value that is used twice gets the sum of both gradients."
        yield case("for a value that is used twice", "x: (exp(x) * x).sum()", "x", look)
        yield case("for a step that has one operand twice", "x: (x * x).sum()", "x", look)
        source = "def f(x):\n    a = tanh(x)\n    return (exp(a) * a).sum(); grad(f)(x)"
        look = "A step passes its gradient on only once it has all of it."
        yield _case("grad", "for a step whose result is used twice", source, look)
        look = "Both operands of an add get the same array, so `+=` on one changes the other's too."
        yield case("for sums", "x, y: (exp(x) + (x + y)).sum()", "x, y", look)
        yield case("for sums", "x, y: (exp(y) * (x + y)).sum()", "x, y", look)
        look = "Pass each gradient through `unbroadcast`, with its operand's shape."
        yield case("with broadcasting", "A, x: (A * x).sum()", "A, x", look)
        look = "Each step's gradient must be unbroadcast at once, before it is used or added."
        yield case("with broadcasting", "A, x: (A + exp(x)).sum() + x.sum()", "A, x", look)
        yield case("with broadcasting", "A, x: (A * x * x).sum()", "A, x", look)
        yield case("for a product", "A, W: tanh(A.reshape(2, 1, 3) @ W).max()", "A, W", look)
        look = "It gets zeros, in its own shape."
        yield case("for an argument that is not used", "x, A: x.sum()", "x, A", look)
        yield case("for an unused infinity", "x, y: x.sum()", "x, np.array([np.inf])", look)
        look = "A gradient holds floats, whatever its argument holds."
        yield case("for integers", "x: (x * 0.5).sum()", "np.arange(3)", look)
        look = "Begin at `program.result`, and skip the steps that no gradient has reached."
        yield case("for a step that is not used", "x: (x.sum(), exp(x))[0]", "x", look)
        yield case("for an infinity that is not used", "x: (log(0 * x), x.sum())[1]", "x", look)
        yield case("for a comparison", "x: ((tanh(x) > 0) * x).sum()", "x", look)
        yield case("for no steps", "x: x", "np.array(2.0)", look)
        yield case("for a constant result", "x: 1.5", "x", "Every argument then gets zeros.")
        look = "Raise a TypeError if the result is a tuple, or has any shape but ()."
        for result in "x * x", "(x.sum(),)", "x.sum(keepdims=True)":
            source = f"errors = []; try:\n    grad(lambda x: {result})(x)"
            source += "; except TypeError as error:\n    errors.append(error); len(errors)"
            yield _case("grad", "for a result that is not one number", source, look)
        yield case("for a plain number", "x, y: x * y + x", "3.0, 4.0")
        look = "However small or large a gradient is, it is passed on as it is."
        for factor in "1e20", "1e-20":
            yield case("for extreme gradients", f"x: (x * {factor}).sum() / {factor}", "x", look)
        source = "c = 2; slope = grad(lambda x: c * x); slope(1.0); c = 5; slope(3.0)"
        yield _case("grad", "for a changed global", source, "Unlike jit, it traces each time.")
        source = "slope = grad(lambda x: (x**3).sum()); slope(x); slope(y); slope(A)"
        yield _case("grad", "the second time", source, "Each call begins with no gradients.")
        look = "The values are tracers here, so compute only with their operators and methods."
        source = "f = lambda A, x, y: (exp(A) * x * x).sum(); jit(grad(f))(A, x, y)"
        yield _case("grad", "under jit", source, look)
        source = "slope = grad(lambda x: x**3 + x); grad(lambda x: slope(x)[0])(2.0)"
        yield _case("grad", "for a gradient of a gradient", source, look)
        source = "grad(lambda x: x * grad(lambda y: x * y)(x)[0])(2.0)"
        yield _case("grad", "with a tracer from further out", source, _FOREIGN)
        yield _case("grad", "for many paths", _DOUBLING + "grad(f)(x)")
        yield _case("grad", "for a long record", _DEEP + "grad(f)(x)")
        ask = "grad(f)(x, y); jit(grad(f))(x, y)"
        yield from _random_cases("grad", ask, ["{0}.sum()", "{0}.sum() * {1}.sum()"])

    def prune(self) -> Iterator[Case]:
        for when, result, look in [
            ("", "(exp(x), tanh(y))[0]", "The tanh is not needed."),
            ("for a chain", "tanh(exp(x)) * y", "All that a needed step uses is needed, in order."),
            ("for a dead chain", "(tanh(exp(x)), y * x)[1]", "Only a needed step's use counts."),
            ("for two operands", "exp(x) * tanh(y)", "Every operand of a needed step is needed."),
            ("for constants", "exp(x * np.ones(3)).sum((0,))", "Only a tracer can be needed."),
            ("for a tuple", "(exp(x), tanh(y), log(x))[:2]", "Each of its values is needed."),
            ("for a tuple in a tuple", "(x, (exp(x), y))", "`each` reaches all of its values."),
            ("in its order", "(exp(x), tanh(y))[::-1]", "The steps keep the order that they had."),
            ("for a comparison", "exp(x) > tanh(y)", "Every operand of a needed step is needed."),
            ("for a constant result", "(exp(x), 1.5, np.ones(2))[1:]", "It needs no step."),
            ("for a result that is an input", "(exp(x), y)[1]", "It needs no step."),
            ("for a step on constants", "x * exp(2.0)", "A step that is needed stays."),
            ("for equal steps", "(exp(x), exp(x), exp(x))[1:]", "Go by tracers, not by looks."),
        ]:
            yield _case("prune", when, f"prune(trace(lambda x, y: {result}, [x, y]))", look)
        source = "program = trace(lambda x: (exp(x), tanh(x))[0], [x]); _ = prune(program); program"
        yield _case("prune", "", source, "It has changed the program that it was given.")
        yield _case("prune", "for many paths", _DOUBLING + "len(prune(trace(f, [x])).steps)")
        yield _case("prune", "for a long record", _DEEP + "len(prune(trace(f, [x])).steps)")
        yield from _random_cases("prune", "prune(trace(f, [x, y]))", _RESULTS)
