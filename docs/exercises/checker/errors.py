"""An exception, in a learner's words: what it usually means, where it came, and its own message."""

import re
import textwrap
import traceback
from pathlib import Path

from .course import HOME
from .probes import Mistake

# A pattern -> what it means. The first that fits is said. A pattern is matched against three lines:
#     the error's type and message
#     @ the learner's line
#     the sizes of this case, and the folders that the error came through
_MEANINGS = {
    # The tracers of stage 9
    r"NumPy cannot make an array of it|'Tracer' does not support ufuncs": (
        "NumPy was given a tracer, which has no numbers. Compute with `apply`, or with the "
        "tracer's own operators and methods. For zeros or ones in its shape, use np.shape(x). "
        "`array += tracer` is NumPy's too, so write `a = a + b`."
    ),
    r"a tracer has no numbers, so `if`": (
        "To find out whether a tracer is there, ask `in` or `is None`, and not for its truth."
    ),
    r"a tracer has no numbers, so `==`": (
        "Looking for a value in a list compares it with each entry. Ask first whether it is a "
        "tracer, and keep tracers in a dict or a set."
    ),
    r"'Tracer' object (has no attribute|is not (iterable|subscriptable))|type 'Tracer' has no": (
        "This is one tracer, which is neither a tuple nor an array: it has only what its class "
        "gives it. For a result that may be one value or a tuple, use `each`."
    ),
    r"^KeyError: \(?Tracer": (
        "A dict is asked for a tracer that it lacks. Among values, that may be one from a trace "
        "further out, which stands for itself. Among gradients, it may be one that got none."
    ),
    r"unhashable type: 'numpy.ndarray'": (
        "An array cannot be the key of a dict, or be in a set. Ask first what kind of thing it is."
    ),
    r"'(float|int)' object has no attribute '(shape|ndim|sum|reshape)'": (
        "A plain number is no array. `np.shape(x)` works on both, and `np.ones(())` is a 1 that is "
        "an array."
    ),
    r"^RecursionError": "It calls itself too deeply. Use a loop.",
    # JAX
    r"pallas[./]ops": (
        "This is one of JAX's ready-made kernels, and those for GPUs do not run on a TPU. Write "
        "your own, with pl.pallas_call."
    ),
    r"has no attribute '?(unsqueeze|permute|masked_fill|contiguous|dim|numel|detach|softmax)\b": (
        "That method is PyTorch's, and JAX's arrays have NumPy's. A new axis is `A[:, None]`, "
        "another order of axes is `A.transpose(...)`, and a mask is `jnp.where`."
    ),
    r"pass a Ref|Ref.* (is not a valid JAX type|requires ndarray)|got .*Ref.* at position": (
        "A Ref is a place in memory, and not an array. Read all of it with `X_ref[...]`, or some "
        "rows with `X_ref[pl.ds(start, size), :]`."
    ),
    "^TracerArrayConversionError": (
        "NumPy got one of JAX's tracers, which stand in for arrays under jit, grad, vmap and scan. "
        "Use jnp here, and not np; to index a NumPy array with a tracer, first make it a jnp one."
    ),
    "^TracerBoolConversionError": (
        "Python's `if`, `min` and `max` need a value, and a traced array has none yet. "
        "Use jnp.where, jnp.minimum or jnp.maximum."
    ),
    r"^ConcretizationTypeError.*size argument": (
        "The length of this result depends on values, which jit cannot compile. Find a way in "
        "which every shape is fixed."
    ),
    "^(ConcretizationTypeError|TracerIntegerConversionError)|concrete values of integer": (
        "A traced array has no value yet, so it cannot become a Python number, as int(), float(), "
        "range(), `math` and any shape ask. Keep it an array, and use jnp. The size of a "
        "slice is a shape too: keep that fixed, and hide the rest with a mask."
    ),
    "^NonConcreteBooleanIndexError": (
        "A[mask] has a shape that depends on values, which jit cannot compile. "
        "Keep the shape, and use jnp.where."
    ),
    "^IndexError.*(static|[Ss]lice)": (
        "A slice up to a tracer has a shape that depends on a value, which jit cannot compile. "
        "Keep all the slots and mask some, or take a fixed number with jax.lax.dynamic_slice."
    ),
    "^UnexpectedTracerError": (
        "A tracer was kept after its function had ended, in a list or a dict. Return it instead."
    ),
    "immutable": "JAX's arrays never change. In place of `A[i] = x`, write `A = A.at[i].set(x)`.",
    "numpy.ndarray' object has no attribute 'at'": (
        "Only JAX's arrays have `.at`: make it with jnp."
    ),
    "Context.*(valid JAX type|abstract array)": (
        "JAX transforms functions of arrays, and of dicts and tuples of them. A Context is none of "
        "those: pass cx.variables, and make a new Context inside."
    ),
    "abstract array|valid JAX type": (
        "JAX got an argument that is not an array. For jit, name it in static_argnames. For any "
        "other transformation, let the inner function read it from outside."
    ),
    "Non-hashable static": "An argument that holds arrays is named as static. It should not be.",
    "scalar-output": "A gradient is that of one number, and this function gives an array.",
    "grad requires real- or complex": (
        "It differentiates by an array of integers. The gradient is by the first argument, which "
        "should be the variables."
    ),
    "context is frozen": (
        "It asks for a variable that does not exist. Compare the name in the message, and so the "
        "scopes that lead to it, with the docstring's."
    ),
    r"^ValueError: \S+ has shape": (
        "The variable exists with another shape. Do two layers share a scope, and so a name?"
    ),
    # shard_map
    r"[Uu]nbound axis name": (
        "A collective such as `pmean`, or `axis_index`, works only inside the function that "
        "shard_map runs, and with the name of one of the mesh's axes. Check both."
    ),
    r"in_specs.*too long|shard_map.*rank 0.*in_specs": (
        "An in_spec cuts an axis that its argument does not have. A key or a single number cannot "
        "be cut: give it PartitionSpec(), so that each device has the whole."
    ),
    r"out_specs.*(too long|rank 0)": (
        "An out_spec joins the devices' results along an axis that they do not have. For a single "
        "number that all devices agree on, give PartitionSpec()."
    ),
    r"out_specs.*(replication|varying)": (
        "An out_spec of PartitionSpec() says that all devices have the same result, and they do "
        "not. To join their rows, name the mesh's axis in it. To make them agree, sum or average."
    ),
    r"not evenly divisible": (
        "A spec cuts an axis whose length the number of devices does not divide. Check which "
        "arguments, and which of their axes, the specs cut, and along which axes of the mesh."
    ),
    r"(in|out)_specs.*(prefix|pytree|structure)|specs argument must": (
        "The specs do not line up with the arguments or the results: give a tuple with one "
        "PartitionSpec for each, in their order."
    ),
    r"(axis|axes|Resource).*(not|n't) .*mesh|mesh.*(axis|axes) name": (
        "A spec names an axis that the mesh does not have."
    ),
    r"varying manual axes": (
        "Under shard_map's checks, a value that differs between devices has met one that is taken "
        "to be the same on all. Pass check_vma=False."
    ),
    # scan, vmap, custom_vjp and Pallas
    r"carry input and carry output|body_fun output and input": (
        "The carry must keep its structure, shapes and dtypes from one turn of the loop to the "
        "next. Compare its first value with what the body returns. A scan's body returns "
        "`carry, None`: if it returns only a carry that is a pair, the first half is taken for it."
    ),
    r"scan body output must be a pair": (
        "The body of a scan returns a pair, the carry and an output, and yours returns one thing. "
        "If it has no output, write `return carry, None`."
    ),
    r"scan got value": "All that a scan loops over must have a first axis, of one length.",
    r"vmap (got inconsistent|was requested|in_axes)": (
        "vmap cuts each argument along its first axis, unless in_axes has None for it. Give "
        "in_axes one entry for each argument, with None for what all examples share."
    ),
    r"Reverse-mode differentiation does not work": "A while loop has no gradient: use scan.",
    r"No VJP defined": "The custom_vjp has no rules yet: call its defvjp(forward, backward).",
    r"Custom VJP fwd rule": "The forward rule returns a pair: the result, and what to keep.",
    r"Custom VJP (bwd )?rule": (
        "The backward rule returns a tuple with one gradient for each argument, in their order, "
        "and each with its argument's shape."
    ),
    r"Only interpret mode": (
        "A CPU can only interpret a kernel: pass `interpret` on to pallas_call."
    ),
    r"last two dimensions of your block shape": (
        "A TPU does not accept these blocks. Their last two lengths must be multiples of 8 and of "
        "128, or else those of the whole array."
    ),
    r"[Ii]ndex map|Block shape for": (
        "A BlockSpec needs a length for each axis of its array, and a function that takes an index "
        "for each axis of the grid and returns one for each axis of the array."
    ),
    r"captures constants": (
        "A kernel cannot use an array from outside: make it in the kernel's own function, with jnp."
    ),
    r"kernel function.*None": "A kernel returns nothing: it writes its result into the last Ref.",
    r"Pallas TPU lowering|Unimplemented primitive": (
        "The kernel runs when it is interpreted, but uses an operation that a TPU's kernels lack."
    ),
    # Shapes
    r"(dot_general|matmul|contracting).*\n(@.*\n)?.*number of devices": (
        "The two arrays of a product do not fit. Inside shard_map, a device has only its share of "
        "an axis that is cut. So the axis that a product sums over must be cut in both of its "
        "arrays, or in neither. PartitionSpec(name) cuts the first axis, and "
        "PartitionSpec(None, name) the second."
    ),
    r"[Ii]ncompatible shapes.*\n(@.*\n)?.*number of devices": (
        "Two arrays meet whose shapes do not fit. Inside shard_map, a device has only its share of "
        "an array that is cut. So use the inner function's own arguments, and their shapes."
    ),
    r"transpose permutation|axes don't match|transpose.* takes": (
        "Unlike PyTorch's, `transpose` takes the new order of all the axes. To swap two, use "
        "`swapaxes`."
    ),
    r"(dot_general|matmul|contracting|\bbroadcast).*\n@ .*\w\.T\b": (
        "The shapes do not fit. `.T` reverses all the axes of an array. To swap only the last "
        "two, write `.swapaxes(-1, -2)`."
    ),
    r"dot_general|matmul|contracting": (
        "The two arrays of a product do not fit. `A @ B` sums over the last axis of A and the last "
        "but one of B, which must be as long: one of them may need a transpose."
    ),
    r"[Ee]instein|einsum|Size of label|Output character": (
        "The letters of an einsum do not fit its arrays: each needs one letter an axis, and a "
        "letter stands for one length."
    ),
    r"\bbroadcast|[Ii]ncompatible shapes|same number of dimensions": (
        "Two arrays meet whose shapes do not fit. Shapes are lined up from their last axes, so a "
        "sum or a mean may need keepdims=True, or an array a new axis, [..., None]."
    ),
    r"^\w+: (cannot )?reshape": "A reshape must keep the number of entries, and this one does not.",
    r"[Tt]oo many indices|out of bounds|index out of range": (
        "An index or an axis lies outside its array or list. Print the shape or length at "
        "this line."
    ),
    r"values to unpack|cannot unpack|iteration over a 0-d": (
        "The names left of the = are not as many as the things right of it."
    ),
    r"operand type.*'(dict|tuple)'|got <class 'dict'>|'dict' object has no attribute": (
        "A dict or a tuple is used as if it were one array. Loop over it, or use jax.tree.map."
    ),
    r"^UnicodeDecodeError": (
        "These bytes are no whole UTF-8 text: see what the docstring says of that."
    ),
    r"bytes must be in range": (
        "Only the numbers 0 to 255 are bytes. From 256 on, an id is a merge."
    ),
    r"^KeyError": "A dict is asked for a key that it does not have.",
    r"^ZeroDivisionError": "It divides by zero.",
    r"^NameError": "It uses a name that is not defined there.",
    r"(max|min)\(\).*empty": "It asks for the largest or the smallest of nothing.",
    r"positional argument|keyword argument": "A call does not fit the arguments of its function.",
}


def own_frames(error: BaseException, path: str) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]


def _message(error: BaseException) -> str:
    """Whole paragraphs of it, but for lines that are about the checker's own files."""
    kept: list[str] = []
    for paragraph in f"{type(error).__name__}: {error}".split("\n\n"):
        if len(kept) > 10 and not kept[-1].endswith(":"):
            break
        kept += [line for line in paragraph.splitlines() if str(HOME / "checker") not in line]
    return "\n".join(
        textwrap.fill(line, 96, break_long_words=False) for line in kept if line.strip()
    )


def explain_error(
    error: BaseException, path: str, sizes: dict[str, int] | None = None, starter: str = ""
) -> str:
    if isinstance(error, Mistake):
        return textwrap.fill(str(error), 96)
    if isinstance(error, SyntaxError):
        return "".join(traceback.format_exception_only(error)).rstrip()
    given = {line.strip() for line in starter.splitlines()}  # the learner did not write those
    frames = [frame for frame in own_frames(error, path) if frame.line not in given][-3:]
    text = " ".join(f"{type(error).__name__}: {error}".split())
    text += f"\n@ {frames[-1].line}" if frames else ""
    everywhere = traceback.extract_tb(error.__traceback__)
    text += f"\n{sizes} {[Path(frame.filename).parent.as_posix() for frame in everywhere]}"
    meaning = next((words for pattern, words in _MEANINGS.items() if re.search(pattern, text)), "")
    if sizes and re.search("shape|dimension|[Ss]ize", str(error)):
        meaning += f" Here {', '.join(f'{letter} is {n}' for letter, n in sizes.items())}."
    lines = [f"{path}, line {at.lineno}, in {at.name}:\n    {at.line}" for at in frames]
    if not str(error) and everywhere[-1].filename != path:  # such as an `assert` inside JAX
        lines.append(f"which fails inside {everywhere[-1].name}, at:\n    {everywhere[-1].line}")
    details = "\n".join([*lines, _message(error)])
    return "\n\n".join(filter(None, [textwrap.fill(meaning.strip(), 96), details]))
