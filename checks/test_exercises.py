"""The exercises' checker passes every right answer, and says what is wrong with any other."""

import ast
import inspect
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import PLAYS, PRODUCT, ROOT, finish, start
from test_docs import assert_shows, blocks

import test_transformer  # for its eight devices, too

FOLDER = ROOT / "docs/exercises"
sys.path.append(str(FOLDER))

import check  # noqa: E402
from checker import explanation  # noqa: E402
from checker.course import EXERCISES, Slip, folder_of  # noqa: E402
from stage_1_to_4 import answers  # noqa: E402
from stage_1_to_4.backward import gradient_by_hand  # noqa: E402
from stage_9_grad_and_jit import snippets  # noqa: E402

explanation.STRICT = True
PAGE = "docs/exercises/README.md"
FOLDERS = sorted({exercise.folder for exercise in EXERCISES.values()})


def file_of(name, kind="answers"):
    """The source of the starter or the answers that have this exercise."""
    return (FOLDER / EXERCISES[name].folder / f"{kind}.py").read_text()


def names_in(folder):
    return [name for name, exercise in EXERCISES.items() if exercise.folder == folder]


ANSWERS, STARTER, FIRST_25 = file_of("gelu"), file_of("gelu", "starter"), names_in("stage_1_to_4")


@pytest.fixture
def said(capsys):
    """What the checker says of this source, on one line."""

    def said(source, *names):
        Path("mine.py").write_text(source)
        is_right = check.check("mine.py", list(names))
        output = capsys.readouterr().out
        assert is_right == output.endswith(f"\n{len(names)} of {len(names)} right\n")
        return " ".join(output.split())

    return said


def answering(name, body, source=None):
    """The answers, with another body for one function."""
    arguments = ", ".join(EXERCISES[name].parameters)
    return f"{source or file_of(name)}\ndef {name}({arguments}):\n    " + body.replace(
        "; ", "\n    "
    )


def edited(name, *edits):
    """The answers, with these `old, new` in one function."""
    return f"{file_of(name)}\n{EXERCISES[name].source_with(Slip(edits, ''))}"


def test_the_starter_is_written_once_and_has_everything_to_do():
    output, _ = finish(start(FOLDER / "check.py", "mine.py"), status=1)
    assert Path("mine.py").read_text() == STARTER
    assert re.findall(r"(?m)^  (\w+) +to do$", output) == FIRST_25
    assert "Write gelu next, at line" in output and output.endswith("\n0 of 25 right\n")
    mine = answering("gelu", "return jax.nn.gelu(X)  # é", STARTER).replace("\n", "\r\n")
    Path("mine.py").write_bytes(mine.encode("utf-8-sig"))
    assert "1 of 1 right" in finish(start(FOLDER / "check.py", "mine.py gelu"))[0]
    assert Path("mine.py").read_bytes() == mine.encode("utf-8-sig")


@pytest.mark.parametrize(
    "words, message",
    [
        ("gelu", "Name a Python file"),
        ("mine.py glue", "no exercise 'glue'"),
        ("mine.py --hint", "needs an exercise's name"),
        ("nowhere/mine.py", "No such file"),
        ("wide.py", "not UTF-8"),
    ],
)
def test_a_mistake_in_the_command_writes_nothing(words, message):
    Path("wide.py").write_text(STARTER, "utf-16")
    with pytest.raises(SystemExit, match=message):
        check.main(words.split())
    assert sorted(path.name for path in Path().iterdir()) == ["text.txt", "wide.py"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_starter_the_answers_and_the_lesson_have_the_same_arguments(folder):
    def arguments(source):
        functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
        return {node.name: [arg.arg for arg in node.args.args] for node in functions}

    names = names_in(folder)
    starter, lesson = arguments(file_of(names[0], "starter")), arguments(PRODUCT.read_text())
    assert [name for name in starter if name in EXERCISES] == names
    for name in names:
        assert starter[name] == EXERCISES[name].parameters == lesson.get(name, starter[name])


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_answers_are_all_right(folder, said):
    names = names_in(folder)
    output = said(file_of(names[0]), *names)
    stages = sorted({str(EXERCISES[name].stage) for name in names})
    assert re.findall(r"run\.py mine\.py (\d)", output) == stages
    assert output.endswith(f"{len(names)} of {len(names)} right")


def test_the_lessons_own_functions_are_all_right(said):
    names = *FIRST_25[:10], "cross_entropy", "gradient", "adamw"
    assert said(PRODUCT.read_text(), *names).endswith("13 of 13 right")


def test_a_hint_has_the_formula_that_the_starter_leaves_out(capsys):
    check.main(["mine.py", "norm_backward", "attention_backward", "--hint"])
    output = capsys.readouterr().out
    for formula in "mean(dunit * unit)", "P * (dP -":
        assert formula in output and formula not in STARTER
    assert not Path("mine.py").exists()


def test_the_gradient_by_hand_is_jaxs():
    config, W = test_transformer.TINY, test_transformer.random_variables()
    X_bt, Y_bt = test_transformer.random_batch(3, 9)
    batch = X_bt, np.where(np.arange(9) < 2, -1, Y_bt)
    found = jax.jit(lambda W: gradient_by_hand(answers, answers.Context(config, W), *batch))(W)
    right = jax.jit(lambda W: test_transformer.jt.gradient(answers.Context(config, W), *batch))(W)
    jax.tree.map(test_transformer.close, found, right)


BY_JOINED_BYTES = """
def by_joined_bytes(text, merges):
    spellings = [bytes([byte]) for byte in range(256)]
    for left, right in merges:
        spellings.append(spellings[left] + spellings[right])
    ids = {spelling: spellings.index(spelling) for spelling in spellings}
    result, pairs = [], lambda parts: enumerate(pairwise(parts))
    for word in words(text):
        parts = [bytes([byte]) for byte in word.encode()]
        while known := [(ids[a + b], i) for i, (a, b) in pairs(parts) if a + b in ids]:
            i = min(known)[1]
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        result += [ids[part] for part in parts]
    return result
"""
OTHER_WAYS = [
    ("gelu", "return X * jax.nn.sigmoid(2 * np.sqrt(2 / np.pi) * (X + 0.044715 * X * X * X))"),
    (
        "norm",
        "d = [X_btd.shape[2]]; bias = cx.get_variable('bias', (*d,), 0, 0); "
        "return jax.nn.standardize(X_btd) * cx.get_variable('weight', (*d,), 1) + bias",
    ),
    (
        "attention",
        "S = Q_bhtk @ K_bhsk.mT * Q_bhtk.shape[3] ** -0.5; "
        "return jax.nn.softmax(S - 1e9 * (1 - jnp.tri(S.shape[3]))) @ V_bhsk",
    ),
    (
        "attention",
        "QKV = (A.swapaxes(1, 2) for A in (Q_bhtk, K_bhsk, V_bhsk)); "
        "return jax.nn.dot_product_attention(*QKV, is_causal=True).swapaxes(1, 2)",
    ),
    (
        "cross_entropy",
        "hot = jax.nn.one_hot(Y_bt, logits_btv.shape[2]); "
        "return -(hot * jax.nn.log_softmax(logits_btv)).sum(2)",
    ),
    ("rows", "return [jnp.array([tokens[s + i :][:T] for s in starts_b]) for i in (0, 1)]"),
    (
        "draw",
        "top, ids = jax.lax.top_k(logits_v, top_k or len(logits_v)); "
        "if not temperature: return ids[0]; "
        "return jax.random.choice(key, ids, p=jax.nn.softmax(top / temperature))",
    ),
    (
        "gelu_backward",
        "grad = lambda U: 1 - jnp.tanh(U) ** 2; jacobian = 0.7978845608 * (1 + 0.134145 * X * X); "
        "U = 0.7978845608 * (X + 0.044715 * X**3); "
        "return dY * (1 + jnp.tanh(U) + X * grad(U) * jacobian) / 2",
    ),
    (
        "parallel_mlp",
        "lie = lambda A, *axes: jax.lax.with_sharding_constraint(A, jax.NamedSharding(mesh, "
        "jax.sharding.PartitionSpec(*axes))); "
        "return lie(gelu(X_btd @ lie(up_df, None, 'model')) @ lie(down_fd, 'model')) + bias_d",
    ),
    (
        "fsdp_gradient",
        "f = lambda W, *rows: jax.lax.pmean(loss_fn(jax.lax.all_gather(W, 'data', "
        "tiled=True), *rows), 'data'); "
        "f = jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec('data'), out_specs=WHOLE); "
        "return jax.value_and_grad(f)(variables, X_bt, Y_bt)",
    ),
    (
        "device_dropout",
        "f = lambda keys, X: X * (jax.random.uniform(keys[0], X.shape) >= rate) / (1 - rate); "
        "f = jax.shard_map(f, mesh=mesh, in_specs=ROWS, out_specs=ROWS); "
        "return f(jax.random.split(key, mesh.size), X_bd)",
    ),
    (
        "parallel_gradient",
        "f = lambda *args: jax.lax.pmean(loss_fn(*args), 'data'); "
        "f = jax.shard_map(f, mesh=mesh, in_specs=(WHOLE, ROWS, ROWS), out_specs=WHOLE); "
        "return jax.value_and_grad(f)(variables, X_bt, Y_bt)",
    ),
    (
        "step_flops",  # the usual estimate, which counts the biases and the norms too
        "N, D, T = config.n_layer, config.n_embd, config.n_ctx; "
        "return 6.0 * rows * T * (N * (12 * D * D + 13 * D + 2 * T * D) + config.n_vocab * D)",
    ),
    ("encode", "return by_joined_bytes(text, merges)" + BY_JOINED_BYTES),
]


@pytest.mark.parametrize("name, body", OTHER_WAYS, ids=[name for name, _ in OTHER_WAYS])
def test_other_ways_to_write_it_are_all_right(name, body, said):
    assert said(answering(name, body), name).endswith("1 of 1 right")


def test_a_step_that_donates_its_state_is_all_right(said):
    source = edited("jitted_step", '"recipe"))', '"recipe"), donate_argnames="state")')
    assert said(source, "jitted_step").endswith("1 of 1 right")


def test_a_kernel_that_divides_a_traced_integer_is_all_right(said):
    source = edited("flash_kernel", "0, i + 1,", "0, (i * size + size) // size,")
    assert said(source, "flash_kernel").endswith("1 of 1 right")


SLIPS = [(name, slip) for name, exercise in EXERCISES.items() for slip in exercise.slips()]


@pytest.mark.parametrize("name, slip", SLIPS, ids=[f"{name}: {s.edits[0]}" for name, s in SLIPS])
def test_each_slip_gets_its_own_sentence(name, slip, said):
    output = said(edited(name, *slip.edits), name)
    assert re.sub("The case is:.*(?=0 of 1)", "", output).endswith(f"{slip.sentence} 0 of 1 right")


def test_a_slip_is_known_however_it_is_written(said):
    body = "S = Q_bhtk @ K_bhsk.mT / Q_bhtk.shape[3] ** 0.5; "
    body += "return jax.nn.softmax(S + jnp.triu(jnp.full(S.shape, -1e9), 2)) @ V_bhsk"
    output = said(answering("attention", body), "gelu", "attention")
    assert_shows(output, blocks(PAGE, "text")[0])


@pytest.mark.parametrize(
    "name, old, new, line, hint",
    [
        ("gelu", "1 + jnp.tanh(U)", "1 + np.tanh(U)", "np.tanh(U)", "Use jnp here"),
        ("gelu", "1 + jnp.tanh(U)", "1 + tanh(U)", "+ tanh(U)", "NameError"),
        ("gelu", "    U = ", "    X[0] = 0; U = ", "X[0] = 0", "A.at[i].set(x)"),
        ("adamw", "jnp.minimum(1,", "min(1,", "shrink = min(1,", "jnp.minimum"),
        (
            "cross_entropy",
            "    return jnp.where(Y",
            "    Y_bt[Y_bt > 0]; return jnp.where(Y",
            "Y_bt[",
            "A[mask]",
        ),
        (
            "draw",
            "return logits_v.argmax()",
            "return int(logits_v.argmax())",
            "int(",
            "Keep it an array",
        ),
        (
            "gradient",
            "(loss_of)(cx.variables)",
            "(loss_of)(cx)",
            "(loss_of)(cx)",
            "pass cx.variables",
        ),
        ("gradient", "Y_bt).sum() /", "Y_bt) /", "value_and_grad", "one number"),
        ("jitted_step", '"loss_fn", "recipe"', '"loss_fn",', "TypeError", "static_argnames"),
        ("jitted_step", '"loss_fn", ', '"state", "loss_fn", ', "Error", "named as static"),
        (
            "cached_attention",
            "jnp.arange(S) <= position",
            "jnp.arange(S) <= jnp.arange(S)[: position + 1].max()",
            "[: position + 1]",
            "Keep all the slots",
        ),
        (
            "attention",
            'jnp.einsum("bhtk,bhsk->bhts", Q_bhtk, K_bhsk)',
            "Q_bhtk @ K_bhsk.T",
            ".T",
            "reverses all the axes",
        ),
        (
            "device_dropout",
            "(WHOLE, ROWS)",
            "(ROWS, ROWS)",
            "on_all(",
            "A key or a single number cannot be cut",
        ),
        (
            "device_dropout",
            "out_specs=ROWS",
            "out_specs=WHOLE",
            "on_all(",
            "To join their rows, name the mesh's axis",
        ),
        (
            "parallel_gradient",
            "on_all(variables, X_bt, Y_bt)",
            "jax.lax.pmean(on_all(variables, X_bt, Y_bt), 'data')",
            "pmean(on_all",
            "only inside the function that shard_map runs",
        ),
    ],
)
def test_an_error_shows_the_learners_line_and_no_other(name, old, new, line, hint, said):
    output = said(edited(name, old, new), name)
    assert line in output and hint in output and not output.endswith(": 0 of 1 right")
    assert set(re.findall(r"\w+\.py\b", output)) <= {"mine.py"}


@pytest.mark.parametrize("last_line", ["def f(:", "import nothing", "raise SystemExit(0)"])
def test_an_error_outside_the_functions_shows_its_line(last_line, capsys):
    Path("mine.py").write_text(f"{ANSWERS}{last_line}\n")
    with pytest.raises(SystemExit, match="1"):
        check.main(["mine.py"])
    output = capsys.readouterr().out
    assert f"line {len(ANSWERS.splitlines()) + 1}" in output and last_line in output


@pytest.mark.parametrize(
    "name, body, expected",
    [
        ("gelu", "jax.nn.gelu(X)", "Is a `return` missing?"),
        (
            "gelu",
            "return jax.nn.gelu(X).T",
            "has the shape (28, 5, 3), and should have (3, 5, 28). Its numbers are right, but "
            "it is transposed",
        ),
        ("gelu", "return jax.lax.stop_gradient(jax.nn.gelu(X))", "hides a value from jax.grad"),
        ("dense_backward", "return X_bti", "returns an array, and should return dX, dweight"),
        (
            "gelu_backward",
            "from jax import vjp as pull; return pull(gelu, X)[1](dY)[0]",
            "It has JAX take a derivative",
        ),
        (
            "adamw",
            "grads['ln_f.bias'] = -grads['ln_f.bias']",
            "changes a dict or a list that it was given",
        ),
        (
            "device_dropout",
            "return X_bd * (jax.random.uniform(key, X_bd.shape) > rate) / (1 - rate)",
            "It does not use jax.shard_map",
        ),
        ("unembed", "return cx.get_variable('head', (3,))", "has 'head', which does not belong"),
    ],
)
def test_other_mistakes_are_described(name, body, expected, said):
    assert expected in said(answering(name, body), name)


GRADIENT_OF = "jax.value_and_grad(loss_fn)(state"
JITTED = '@partial(jax.jit, static_argnames=("loss_fn", "recipe"))'
MASK = "jnp.where(visible_ts, scores_bhts, -jnp.inf)"
UNLISTED = [  # no slip has these: an exercise, its edits, and a part of what is said
    (
        "jitted_step",
        [JITTED, "", GRADIENT_OF, "jax.value_and_grad(jax.jit(loss_fn))(state"],
        "Only a part of the step is compiled",
    ),
    (
        "jitted_step",
        [
            JITTED,
            "gradient_of = jax.jit(lambda f, *a: jax.value_and_grad(f)(*a), static_argnums=0)",
            GRADIENT_OF,
            "gradient_of(loss_fn, state",
        ],
        "Only a part of the step is compiled",
    ),
    (
        "adamw",
        [
            "name, W in state.variables.items()",
            "(name, W), G in zip(state.variables.items(), grads.values())",
            "* grads[name]",
            "* G",
        ],
        "pair the entries by their names",
    ),
    (
        "parallel_gradient",
        ["Variables, X_bt: Array, Y_bt: Array) ->", "Variables, *_) ->"],
        "loss_fn is given all 16 rows",
    ),
    (
        "parallel_gradient",
        ["pmean((loss, grads),", "pmean((loss, jax.tree.map(lambda G: G / 8, grads)),"],
        "is 1/8 of the right one. Here 8 is the number of devices",
    ),
    (
        "dense_backward",
        ["X_bti, dY_bto)", "X_bti, dY_bto) / len(X_bti)"],
        "dweight is 1/3 of the right one. Here 3 is the number of rows",
    ),
    ("dense_backward", ["->io", "->oi"], "it is transposed"),
    ("dense_backward", ["sum((0, 1))", "sum(0)"], "The sum over its axis 0 would be right"),
    (
        "attention_backward",
        ["dscores_bhts / math.sqrt(K)", "dscores_bhts / K"],
        "dV is right, and dQ and dK are not",
    ),
    (
        "attention_backward",
        ["dscores_bhts / math.sqrt(K)", "dscores_bhts"],
        "2.646 is the root of the width of a head",
    ),
    (
        "attention_backward",
        ["dP_bhts).sum(-1", "dP_bhts).sum(-2"],
        "No value in your code matches dscores",
    ),
    (
        "cross_entropy_backward",
        ["P_btv - is_target_btv", "is_target_btv - P_btv"],
        "right but for its sign",
    ),
    (
        "cross_entropy_backward",
        ["dsurprise_bt[..., None]", "1"],
        "if it were multiplied by the given dsurprise_bt",
    ),
    (
        "norm_backward",
        ["- through_variance", "- through_variance / 2"],
        "the term through the spread is 1/2 of",
    ),
    ("embedding_backward", ["+ from_unembed_vd", ""], "the gradient through `unembed` is missing"),
    (
        "cached_attention",
        ["K_bhsk = cache[0].at", "K_bhsk = cache[0]; K_bhsk.at"],
        "throws it away",
    ),
    ("attention", ["masked_bhts.max", "scores_bhts.max"], "all of a row's exps have rounded to 0"),
    ("attn", ["D // H).swapaxes", "D // H).transpose"], "To swap two, use `swapaxes`"),
    ("device_dropout", ["share_bd.shape", "X_bd.shape"], "a device has only its share"),
    (
        "jitted_step",
        [
            JITTED,
            "first = {}",
            "adamw(state, grads, recipe)",
            "adamw(state, grads, first.setdefault(0, recipe))",
        ],
        "for a second recipe",
    ),
    (
        "dense_backward",
        ["sum((0, 1))", "sum((0, 1)).squeeze()"],
        "The shape of result 2 is (), and should be (1,)",
    ),
    (
        "embedding_backward",
        [
            ".at[X_bt].add(dembedded_btd)",
            "; from_embed_vd = sum(from_embed_vd.at[X].set(A) for X, A in zip(X_bt.T, "
            "dembedded_btd.swapaxes(0, 1)))",
        ],
        "wrong only at token",
    ),
    (
        "rows",
        ["tokens[positions_bt],", "tokens[positions_bt].astype('u1'),"],
        "uint8, which cannot hold",
    ),
    (
        "unembed",
        ["final_btd @ token_vd.T", "(final_btd @ token_vd.T).squeeze()"],
        "is wrong for a batch of one token",
    ),
    (
        "device_dropout",
        ["fold_in(key, jax", "key(jax.random.key_data(key)[-1] + jax"],
        "The masks of one key come again",
    ),
    ("rows", ["+ 1]", "+ 2]"], "Y is shifted: its values come one place early"),
    ("mlp", ["return", "return X_btd +"], "the right one plus the given X_btd"),
    ("norm", [", mean=1.0", ""], "The mean with which 'ln_f.weight' starts is 0, and should be 1"),
    (
        "norm",
        ["var(-1, keepdims=True)", "std(-1, keepdims=True) ** 2"],
        "look for a root or a log of 0",
    ),
    (
        "attention",
        [MASK, "jnp.where(jnp.tril(scores_bhts) == 0, -jnp.inf, scores_bhts)"],
        "hide by position, and not by value",
    ),
    ("attention", [MASK, "scores_bhts + (1 - jnp.tri(T)) * -jnp.inf"], "as 0 * -inf"),
    ("step_flops", ["2 * 2 * T * D", "2 * (T + 1.0) * D"], "halved for the causal mask"),
    ("step_flops", ["2 * 2 * T * D", "4 * T * D * 7 / config.n_layer"], "config = Config(n_"),
    ("step_bytes", ["config.n_layer * layer", "5 * layer"], "for a fixed number"),
    (
        "learn_merges",  # it never counts a new id beside itself
        ["counts[pair] += times[word]", "counts[pair] += times[word] * (pair != (256, 256))"],
        "with the new id beside itself too",
    ),
    ("learn_merges", ["len(merges) < count", "len(merges) < min(count, 3)"], "for another text"),
    (
        "flash_kernel",
        ["K_ref[pl.ds(j * size, size), :]", "jax.lax.dynamic_slice_in_dim(K_ref, j * size, size)"],
        "A Ref is a place in memory",
    ),
    (
        "flash_kernel",
        ["    B, H", "    from jax.experimental.pallas.ops.gpu.attention import nothing; B, H"],
        "one of JAX's ready-made kernels",
    ),
    ("parallel_mlp", ['(None, "model")', '("model")'], "cut in both of its arrays, or in neither"),
    ("scanned_blocks", ["carried_btd), None", "carried_btd)"], "write `return carry, None`"),
    ("accumulated_gradient", ["results), None", "results)"], "only a carry that is a pair"),
    ("per_example_gradients", ["X_t[None]", "X_t.unsqueeze(0)"], "That method is PyTorch's"),
]


@pytest.mark.parametrize("name, edits, expected", UNLISTED, ids=[row[2] for row in UNLISTED])
def test_a_mistake_that_nobody_listed_is_explained(name, edits, expected, said):
    assert expected in said(edited(name, *edits), name)


@pytest.mark.parametrize(
    "name, old, new, cause",
    [
        ("attention", MASK, "jnp.where(jnp.tri(T), -jnp.inf, scores_bhts)", "wrong way round"),
        ("cached_attention", "jnp.arange(S) <= position", "jnp.tri(1, S)", "sees only slot 0"),
    ],
)
def test_a_wrong_mask_gets_its_true_cause(name, old, new, cause, said):
    output = said(edited(name, old, new), name)
    assert cause in output and "cannot see itself" not in output and "overflow" not in output


PLAIN_ATTENTION = (
    "from jax_transformer import Context, attention; return attention(Context(Config()), Q_bhtk, "
    "K_bhsk, V_bhsk)"
)
IN_PYTHON = (
    "\ndef scan(f, carry, xs):\n    for i in range(len(jax.tree.leaves(xs)[0])):\n        carry, "
    "_ = f(carry, jax.tree.map(lambda A: A[i], xs))\n    return carry, None\n"
)
SCATTER = 'jax.lax.psum_scatter(G, "data", tiled=True)'
WRONG_MEANS = [  # each gives the right numbers
    (
        edited(
            "per_example_gradients",
            "jax.vmap(of_one_row, in_axes=(None, 0, 0))(variables, X_bt, Y_bt)",
            "jax.lax.map(lambda row: of_one_row(variables, *row), (X_bt, Y_bt))",
        ),
        "per_example_gradients",
        "one after another",
    ),
    (
        edited("accumulated_gradient", "jax.lax.scan", "scan") + IN_PYTHON,
        "accumulated_gradient",
        "with more parts its program grows",
    ),
    (
        answering(
            "accumulated_gradient",
            "return jax.value_and_grad(loss_fn)(variables, jnp.concatenate(X_nbt), "
            "jnp.concatenate(Y_nbt))",
        ),
        "accumulated_gradient",
        "all parts at once",
    ),
    (
        edited("scanned_blocks", "jax.lax.scan", "scan") + IN_PYTHON,
        "scanned_blocks",
        "with more layers its program grows",
    ),
    (
        edited("scanned_blocks", "X_btd, stacked)", "X_btd, stacked, unroll=True)"),
        "scanned_blocks",
        "a scan with `unroll`",
    ),
    (
        answering("lean_norm", "return _lean_norm_forward(X_btd, gain_d, bias_d)[0]"),
        "lean_norm",
        "the backward pass is JAX's own",
    ),
    (
        edited(
            "lean_norm",
            "spread_bt1, gain_d)",
            "spread_bt1, gain_d, X_btd)",
            "gain_d = kept",
            "gain_d, _ = kept",
        ),
        "lean_norm",
        "keeps 2 arrays as large as X",
    ),
    (edited("scanned_sample", "(own_key,", "(key,"), "scanned_sample", "drawn with the same key"),
    (
        answering("flash_attention", PLAIN_ATTENTION),
        "flash_attention",
        "an array of at least 512 by 512",
    ),
    (
        edited("flash_attention", "    start =", "    import numpy; mask = numpy.tri(T); start ="),
        "flash_attention",
        "for 512 positions it makes an array",
    ),
    (
        edited("flash_attention", "    B, H", "    size = 1; B, H"),
        "flash_attention",
        "takes 1 keys at a time",
    ),
    (
        answering("flash_kernel", "return flash_attention(Q_bhtk, K_bhsk, V_bhsk, size)"),
        "flash_kernel",
        "there is no pl.pallas_call",
    ),
    (
        edited("flash_kernel", "interpret=interpret", "interpret=True"),
        "flash_kernel",
        "only interpreted",
    ),
    (
        edited("flash_kernel", "    B, H", "    size = size if interpret else 20; B, H"),
        "flash_kernel",
        "A TPU does not accept these blocks",
    ),
    (
        answering("parallel_mlp", "return gelu(X_btd @ up_df) @ down_fd + bias_d"),
        "parallel_mlp",
        "does 100% of the multiplying",
    ),
    (
        edited(
            "parallel_mlp",
            '"model") + bias_d',
            '"model") + bias_d * (jax.lax.all_gather(part_btd, "model").sum() < 1e9)',
            "out_specs=WHOLE",
            "out_specs=WHOLE, check_vma=False",
        ),
        "parallel_mlp",
        "There should be just one sum",
    ),
    (
        edited(
            "fsdp_gradient",
            SCATTER,
            'jax.lax.psum(G, "data").reshape(mesh.size, -1, *G.shape[1:])'
            '[jax.lax.axis_index("data")]',
        ),
        "fsdp_gradient",
        "summed whole on every device",
    ),
]


@pytest.mark.parametrize("source, name, why", WRONG_MEANS, ids=[row[2] for row in WRONG_MEANS])
def test_the_right_numbers_by_the_wrong_means_are_an_error(source, name, why, said):
    assert why in said(source, name)


def test_several_merges_for_one_count_are_wrong(said):
    body = (
        "counts = Counter(pair for word in words(text) for pair in pairwise(word.encode())); "
        "return sorted(counts, key=lambda pair: (-counts[pair], pair))[:count]"
    )
    assert "learn_merges is wrong" in said(answering("learn_merges", body), "learn_merges")


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kB on Linux")
def test_counting_the_flops_of_a_long_context_takes_less_than_a_gigabyte():
    shutil.copy(FOLDER / "stage_6_chip/answers.py", "mine.py")
    # A child's peak counts its parent's memory, so a small process starts the checker.
    parent = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    parent += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [parent, sys.executable, FOLDER / "check.py", "mine.py", "step_flops"]
    assert 1e5 < int(finish(start("-c", command))[0].split()[-1]) < 1e6


def test_a_loop_that_never_ends_is_found(said):
    assert "It does not end" in said(edited("merge", "i += 1", "merged.pop()"), "merge")


@pytest.mark.parametrize("folder", FOLDERS[1:])
def test_a_later_stage_has_a_starter_of_its_own(folder, capsys):
    names = names_in(folder)
    for words in f"mine.py --stage {EXERCISES[names[0]].stage}", "mine.py":
        with pytest.raises(SystemExit, match="1"):
            check.main(words.split())
        assert re.findall(r"(?m)^  (\w+) +to do$", capsys.readouterr().out) == names
    starter = Path("mine.py").read_text()
    assert starter == file_of(names[0], "starter")


def test_the_core_knows_no_exercise():
    """A name such as `rows` is a plain word too, so it counts alone, in quotes, or as a call."""
    names = "|".join(EXERCISES)
    unmistakable = "|".join(name for name in EXERCISES if "_" in name)
    pattern = (
        rf"^(?:{names})$|[`'\"](?:{names})[`'\"]|(?<![.\w])(?:{names})\(|\b(?:{unmistakable})\b"
    )
    assert all(re.search(pattern, text) for text in ("gelu", "see `gelu`", "in flash_kernel, it"))
    for path in *FOLDER.glob("*.py"), *FOLDER.glob("checker/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
        assert not [text for text in texts if re.search(pattern, text)], path


def test_an_unknown_mistake_shows_a_tiny_input_and_both_results(said):
    output = said(answering("gelu", "return X + 1"), "gelu")
    X = np.array(ast.literal_eval(re.search(r"X = (\[.*?\]\]\])", output)[1]))
    yours, right = re.search(r"\[0, 0, :\] \[(.*?)\] \[(.*?)\]", output).groups()
    assert X.size <= 24
    test_transformer.close(np.float64(yours.split()), X[0, 0] + 1)
    test_transformer.close(np.float64(right.split()), jax.nn.gelu(X[0, 0]))


def test_a_bug_in_a_diagnosis_raises_here_and_a_learner_still_gets_the_numbers(said, monkeypatch):
    monkeypatch.setattr(explanation, "relation", lambda *_: 1 / 0)
    source = answering("gelu", "return X + 1")
    with pytest.raises(ZeroDivisionError):
        said(source, "gelu")
    monkeypatch.setattr(explanation, "STRICT", False)
    output = said(source, "gelu")
    assert "yours right" in output and "a bug of its own: ZeroDivisionError" in output


def test_an_earlier_function_is_blamed_only_by_those_that_call_it(said):
    output = said(edited("gelu", "X**3", "X**2"), "attn", "block")
    assert "attn right block wrong (it needs gelu) gelu is wrong. The second term" in output
    output = said(answering("gelu", "raise NotImplementedError"), "mlp")
    assert "mlp to do (it needs gelu)" in output


def test_the_first_call_of_each_function_has_numbers(said, monkeypatch):
    first = {}

    def stop():
        frame = sys._getframe(1)
        leaves = jax.tree.leaves(dict(frame.f_locals))
        first.setdefault(frame.f_code.co_name, [isinstance(A, jax.core.Tracer) for A in leaves])
        raise NotImplementedError

    monkeypatch.setattr(sys, "breakpointhook", stop)
    source = STARTER.replace("    raise NotImplementedError", "    breakpoint()")
    said(source.replace("def jitted_step", "@jax.jit\ndef jitted_step"), *FIRST_25)
    assert list(first) == FIRST_25 and not any(map(any, first.values()))


def ending(stage):
    shutil.copy(FOLDER / folder_of(stage) / "answers.py", "mine.py")
    return finish(start(FOLDER / "run.py", f"mine.py {stage}"))[0]


@pytest.mark.parametrize(
    "source",
    [STARTER, "", "def transformer(cx, X_bt): return embed(cx, X_bt)"],
    ids=["empty", "missing", "called"],
)
def test_an_ending_names_the_function_that_it_lacks(source):
    Path("mine.py").write_text(source)
    errors = finish(start(FOLDER / "run.py", "mine.py 2"), status=1)[1]
    assert re.fullmatch(r"error: this needs (transformer|gradient|embed), which .*\n", errors)


def assert_both_learn_alike(output):
    losses = np.float64(re.findall(r"(?m)^ *\d+ +(\S+) +(\S+)$", output))
    assert len(losses) == 7 and losses[-1, 0] < losses[0, 0] - 2
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], atol=2e-3)


def test_stage_1_ends_with_openais_weights():
    assert_shows(ending(1), blocks(PAGE, "text")[1])


def test_stage_2_ends_with_the_plays():
    losses, sample = ending(2).split("ROMEO.", 1)
    words, known = (re.findall("[a-z]+", text) for text in (sample, PLAYS))
    assert float(losses.split()[-1]) < 2 and sum(word in known for word in words) > len(words) / 2


def test_stage_3_ends_with_the_same_losses():
    assert_both_learn_alike(ending(3))


def test_stage_4_ends_with_the_same_losses_and_text_and_eight_masks():
    output = ending(4)
    assert_both_learn_alike(output)
    plain, cached = re.findall(r"cache: +(.*?) *\n", output)
    assert plain == cached and len(set(re.findall(r"[#.]{40}", output))) == 8


def test_stage_5_ends_with_compile_times_and_the_lines_that_teach_most():
    output = ending(5)
    own, lean = map(int, re.findall(r"(\d+) MB", output))
    norms = np.float64(re.findall(r"(?m)^ +(\d+\.\d\d)  \S", output))
    assert re.findall(r"(?m)^ +(\d+) +[\d.]+ +[\d.]+$", output) == ["2", "48"]
    assert lean == round(8 * 1024 * 768 * 4 / 1e6) < own
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 2.1
    assert len(norms) == 8 and norms[:4].min() > 1.5 * norms[4:].max()


def test_stage_6_ends_with_openais_weights_less_memory_and_an_estimate():
    output = ending(6)
    assert blocks(PAGE, "text")[1] in output
    T, plain, flash = np.float64(re.findall(r"(?m)^ +(\d+) +(\d+) +(\d+)$", output)).T
    assert (plain >= 12 * T * T * 4 / 1e6 - 1).all() and flash[-1] < plain[-1] / 10
    rows = re.findall(r"(?m)(?:device|parallelism|FSDP) ([\d. ]+) (\(.*?\)) of", output)
    losses = np.float64([numbers.split() for numbers, _ in rows])
    assert abs(losses - losses[0]).max() < 2e-4 and losses[0, -1] < 0.9 * losses[0, 0]
    assert [share for _, share in rows] == ["(768, 3072)", "(768, 384)", "(96, 3072)"]
    peak, roofline, measured = map(int, re.findall(r"(\d+),000  ", output))
    assert peak == pytest.approx(4 * 123e12 / 854e6 / 1000, 0.01) and peak > roofline > measured


def test_stage_7_ends_with_gpt2s_ids_and_fewer_bits():
    output = ending(7)
    yours, theirs = re.findall(r"(?m)^(?:yours|GPT-2's): +(.*)", output)
    on_bytes, on_merges = map(float, re.findall(r"(?m)^ +\d+ +[\d.]+ +([\d.]+)$", output))
    assert yours == theirs and yours.startswith("[15496, 995, 0,") and on_merges < on_bytes < 3


def test_stage_9_ends_with_jaxs_losses_a_jaxpr_and_one_print_for_each_shape():
    output = ending(9)
    assert_both_learn_alike(output)
    assert re.search(r"d:\[2,4\] = tanh c.*d:f32\[2,4\] = tanh c", output, re.DOTALL)
    assert re.findall(r"is called, with (.*)", output) == ["Tracer((2,))", "Tracer((3,))"]
    assert "fast([3, 4]) is [6 8]" in output and "TypeError: a tracer has no numbers" in output
    before, after = map(int, re.search(r"record has (\d+).* leaves (\d+)", output).groups())
    assert before / 2 < after < before


def test_the_answer_for_grad_is_jaxs_and_pruning_keeps_its_numbers():
    in_jax = {"np": np, "exp": jax.numpy.exp, "log": jax.numpy.log, "tanh": jax.numpy.tanh}
    for lines, variables, shapes in list(snippets.random_functions(300))[::3]:
        source = "\n    ".join(["def f(x, y):", *lines, f"return {variables[-1]}.sum()"])
        in_numpy, args = dict(vars(snippets.starter)), snippets.Snippet("", "", shapes).arrays()
        exec(source, in_jax), exec(source, in_numpy)
        args, small = list(args.values()), snippets.answers
        found = small.run(small.prune(small.trace(small.grad(in_numpy["f"]), args)), args)
        right = jax.jit(jax.grad(in_jax["f"], (0, 1)))(*args)
        for A, B in zip(found, right, strict=True):
            np.testing.assert_allclose(A, B, rtol=1e-3, atol=1e-4, err_msg=source)


@pytest.mark.parametrize(
    "function",
    ["1.0 if x == 0 else 2.0", "x * (x != 3)", "x**x", "x @ np.ones(2)", "x.sum(where=x)"],
)
def test_what_a_tracer_cannot_do_is_an_error_and_never_a_wrong_number(function):
    with pytest.raises(TypeError):
        snippets.answers.jit(eval(f"lambda x: {function}"))(np.ones(2))


@pytest.mark.parametrize(
    "name, old, new, when",
    [
        (
            "grad",
            "if step.result in grads:",
            "if grads.setdefault(step.result, np.zeros(step.result.shape)) is not None:",
            "an infinity",
        ),
        (
            "grad",
            "if step.result in grads:",
            "if type(G := grads.get(step.result, 0)) is Tracer or np.any(abs(G) > 1e-8):",
            "extreme",
        ),
        (
            "grad",
            "= trace(function, args)",
            "= vars(gradients).setdefault(np.shape(args[0]), trace(function, args))",
            "a changed global",
        ),
        ("grad", "or np.shape(program.result) != ()", "", "a result that is not one number"),
        ("prune", "step.operands", "step.operands[: 1 + (step.op != 'greater')]", "a comparison"),
        (
            "trace",
            "steps, result)",
            "steps, result[0] if result in [tuple(inputs)] else result)",
            "another result",
        ),
        ("unbroadcast", "if length == 1", "if length < G.shape[axis]", "an empty axis"),
    ],
)
def test_a_mistake_that_only_rare_inputs_show_is_wrong(name, old, new, when, said):
    assert f"{name} is wrong for {when}" in said(edited(name, old, new), name)


def test_the_starter_of_stage_9_needs_only_numpy():
    source = file_of("trace", "starter") + "import sys; assert 'jax' not in sys.modules"
    Path("mine.py").write_text(source)
    finish(start("mine.py", PYTHONPATH=""))


def test_a_wrong_record_is_shown_beside_the_right_one_with_its_case(said):
    output = said(
        edited("trace", "op, operands))\n        return", "op, operands[::-1]))\n        return"),
        "trace",
    )
    assert "c:[3] = multiply a b c:[3] = multiply b a" in output
    assert "The case is: x = np.random.normal(size=(3,)) trace(lambda x: exp(x) * x, [x])" in output


def test_an_error_in_the_given_code_shows_the_learners_line(said):
    body = "G = np.asarray(G); return RIGHT(G, shape)"
    source = (
        file_of("trace", "starter")
        + "from stage_9_grad_and_jit.answers import unbroadcast as RIGHT"
    )
    output = said(answering("unbroadcast", body, source), "unbroadcast")
    assert "NumPy was given a tracer" in output and "G = np.asarray(G)" in output
    assert "in __array__" not in output


def test_the_pages_snippet_runs(capsys):
    exec(STARTER + inspect.getsource(answers.norm) + blocks(PAGE, "python")[0], {})
    assert "ln_f.weight" in capsys.readouterr().out
