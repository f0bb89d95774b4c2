"""SPOILERS: the programs that are right, but slow. Each has a habit that a TPU punishes."""

from .program import Bug
from .wrong import FIRST_REPORT

_VALIDATE = """    @jax.jit
    def validate(variables: Variables, batch: Batch) -> Array:
        return loss(Context(config, variables), *batch)
"""
_ANEW = """    def validate(variables: Variables, batch: Batch) -> Array:
        compiled = jax.jit(lambda W, rows: loss(Context(config, W), *rows))
        return compiled(variables, batch)
"""
_SPLIT = "key, own_key = jax.random.split(key)\n        state"

SLOW = [
    Bug(
        symptom="The numbers are right, but the program takes about twice as long as yours.",
        fault=["jnp.array([window + [0] * (config.n_ctx - len(window))])\n        key"]
        + ["jnp.array([window])\n        key"],
        measure="Is it computing, or compiling? Have JAX say when it compiles, and for which "
        "shapes.",
        commands=["tbreak sample", "c", 'jax.config.update("jax_log_compiles", True)', "r"],
        look="`draw` should be compiled once. Compare the shapes in its lines that say Compiling.",
        cause="`sample` feeds a window that grows, and each length is a new program. Pad it to "
        "one.",
        moral="jit compiles for each shape, and on a TPU that takes seconds each time. A test that "
        "counts compilations would have caught it.",
    ),
    Bug(
        symptom="The numbers are right, but it is a few seconds slower than yours. With a real "
        "model, it is minutes.",
        fault=[_VALIDATE, _ANEW],
        measure="Time each compiled function, on a call that has been made before. JAX returns "
        "before the work is done, so wait for the result. Then ask whether it was compiled.",
        commands=[
            *FIRST_REPORT,
            "import time; began = time.time()",
            "p jax.block_until_ready(validate(state.variables, held_out)), time.time() - began",
            "with jax.log_compiles(): validate(state.variables, held_out)",
        ],
        look="A second call should take a hundredth of a second, and compile nothing.",
        cause="`validate` makes a new function at each call, and jit knows a function by its "
        "identity. Make it once.",
        moral="jit's cache never had a hit. A test that a second call compiles nothing would have "
        "caught it.",
    ),
    Bug(
        symptom="The numbers are right, but my TPU is busy only half of the time. A laptop shows "
        "the cause but hardly the slowness, since its cores have work either way.",
        fault=[_SPLIT, "own_key = jax.random.fold_in(key, int(state.step))\n        state"],
        measure="Python should run ahead, and hand over the next step while the device works. It "
        "cannot when it needs a number. Record a trace, and see how often it asks for one.",
        commands=[
            "tbreak report, step == 30",
            "c",
            'jax.profiler.start_trace("trace", create_perfetto_trace=True)',
            "tbreak report, step == 60",
            "c",
            "jax.profiler.stop_trace()",
            "import gzip; file = max(Path('trace').rglob('perfetto_trace.json.gz'))",
            "p gzip.open(file, 'rt').read().count('np.asarray(jax.Array)')",
        ],
        look="That counts the arrays that Python has fetched in 30 steps. One report needs 3. To "
        "see the others between the steps, open the file at https://ui.perfetto.dev.",
        cause="`int(state.step)` in `run` waits for the step before. The loop has its own `step`.",
        moral="The device idled while Python made each batch. `int`, `float`, `print` and `if` all "
        "wait. A test that counts the fetches of a run would have caught it.",
    ),
    Bug(
        symptom="The numbers are right, but with a real model on Colab, it compiles for minutes "
        "and then runs out of memory. At this size, a laptop shows the cause but not the slowness.",
        fault=[
            "    @jax.jit\n    def draw",
            "    cx = Context(config, variables)\n\n    @jax.jit\n    def draw",
            "transformer(Context(config, variables), X_1t)",
            "transformer(cx, X_1t)",
        ],
        measure="Look at each program that JAX records. What goes in as an argument, and what has "
        "been built in as a constant?",
        commands=[
            "tbreak LINE text += bytes",
            "c",
            "program = jax.make_jaxpr(draw.__wrapped__)(variables, X_1t, 1, key)",
            "p sum(map(np.size, program.consts))",
        ],
        look="That counts the entries of the constants, and should be tiny.",
        cause="`draw` reads the weights from a context outside it, and not from its argument.",
        moral="jit takes all that is not an argument for a constant. JAX 0.7 copies those into the "
        "program, where the compiler reads every weight, and JAX 0.12 still keeps them alive. A "
        "test of the size of a program's constants would have caught it.",
    ),
    Bug(
        symptom="I switched to bfloat16, but my TPU is hardly faster, and needs as much memory. A "
        "laptop shows the cause but not the slowness, since bfloat16 gains nothing there.",
        setting=["dropout=0.05)", 'dropout=0.05, dtype="bfloat16")'],
        fault=["math.sqrt(2 / math.pi)", "np.sqrt(2 / math.pi)"],
        measure="Is it all bfloat16? Look at the dtypes in the program that JAX records, and then "
        "find the first activation that is float32.",
        commands=[
            *FIRST_REPORT,
            "Context.mark = lambda cx, name, X: print(cx.path + name, X.dtype) or X",
            "program = str(jax.make_jaxpr(partial(transformer, cx))(batch[0]))",
            'p program.count("preferred_element_type=float32"), program.count("dot_general")',
        ],
        look="The two numbers should be 1 and 13: of 13 products, only that of the logits gives "
        "float32. Of the marks, only the scores and the logits should be float32.",
        cause="`gelu` multiplies by one of NumPy's floats. Unlike Python's, those have a dtype, "
        "and bfloat16 times float64 is float32. Use `math.sqrt`.",
        moral="float32 spread through the residual stream to every later product. A test of the "
        "dtypes of the products would have caught it.",
    ),
]
