"""The lesson's specification, in its order. Offline, on eight simulated CPU devices.

Tests marked `gpt2` say "this is GPT-2, trained with AdamW". The others hold for any correct model,
so run them on an edited copy, here mine.py:

    LESSON=mine pytest test_transformer.py -m "not gpt2"
"""

import builtins
import dis
import importlib
import math
import os
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_utils

jt = importlib.import_module(os.getenv("LESSON", "jax_transformer"))
Config, Recipe, UserError = jt.Config, jt.Recipe, jt.UserError
Context, VariableContext = jt.Context, jt.VariableContext

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
if "jax_disable_most_optimizations" in jax.config.values:  # tiny models spend their time compiling
    jax.config.update("jax_disable_most_optimizations", True)

TINY = Config(n_vocab=257, n_ctx=16, n_embd=16, n_head=2, n_layer=2, init_std=0.3)
ONE_LAYER = replace(TINY, n_layer=1)
TOKENS = np.random.default_rng(2).integers(257, size=300)
TEXT = bytes(TOKENS.astype(np.uint8))
close = partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5)
gpt2 = pytest.mark.gpt2


def random_variables(config=TINY):
    """Gains and biases are random too, or a mistake in using them would not show."""
    rng = np.random.default_rng(0)
    shapes = jt.variable_shapes(config)
    return {path: 0.4 * rng.standard_normal(shape, np.float32) for path, shape in shapes.items()}


def random_batch(rows=8, length=16):
    ids = np.random.default_rng(1).integers(257, size=(rows, length + 1), dtype=np.int32)
    return ids[:, :-1], ids[:, 1:]


def mesh_of(count):
    return tpu_utils.make_mesh(jax.devices()[:count])


def numpy_gpt2(W, config, ids, drop=lambda x: x):
    """GPT-2 on one row, in float64, a position and a head at a time. It shares no code."""
    W = {path: np.float64(array) for path, array in W.items()}
    k = config.n_embd // config.n_head

    def layer_norm(x, at):
        x = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)
        return x * W[at + ".weight"] + W[at + ".bias"]

    def linear(x, at):
        return x @ W[at + ".weight"] + W[at + ".bias"]

    x = drop(W["wte.weight"][ids] + W["wpe.weight"][: len(ids)])
    for h in (f"h.{i}." for i in range(config.n_layer)):
        q, key, v = np.split(linear(layer_norm(x, h + "ln_1"), h + "attn.c_attn"), 3, axis=1)
        mixed = np.zeros_like(x)
        for t in range(len(ids)):
            for head in (slice(i, i + k) for i in range(0, config.n_embd, k)):
                exps = np.exp(key[: t + 1, head] @ q[t, head] / np.sqrt(k))
                mixed[t, head] = drop(exps / exps.sum()) @ v[: t + 1, head]
        x = x + drop(linear(mixed, h + "attn.c_proj"))
        u = linear(layer_norm(x, h + "ln_2"), h + "mlp.c_fc")
        u = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
        x = x + drop(linear(u, h + "mlp.c_proj"))
    return layer_norm(x, "ln_f") @ W["wte.weight"].T


def numpy_surprises(W, config, ids):
    logits = numpy_gpt2(W, config, ids[:-1])
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]


def numpy_adamw(W, m, v, G, t, lr, recipe):
    """Update t of Loshchilov and Hutter's algorithm, in place. Gives the gradient's norm."""
    norm = np.linalg.norm(np.concatenate([np.ravel(np.float64(g)) for g in G.values()]))
    for path in W:
        g = np.float64(G[path]) * (1 if norm < recipe.clip else recipe.clip / norm)
        m[path] += (1 - recipe.beta1) * (g - m[path])
        v[path] += (1 - recipe.beta2) * (g**2 - v[path])
        m_hat, v_hat = m[path] / (1 - recipe.beta1**t), v[path] / (1 - recipe.beta2**t)
        kept = 1 - lr * recipe.weight_decay if np.ndim(g) == 2 else 1
        W[path] = kept * W[path] - lr * m_hat / (np.sqrt(v_hat) + 1e-8)
    return norm


def forward(config, variables, X_bt):
    return jax.jit(lambda W, X: jt.transformer(Context(config, W), X))(variables, X_bt)


# ---- Variables -----------------------------------------------------------------------------------


@gpt2
def test_the_first_call_creates_gpt2s_variables_at_gpt2s_scale():
    cx = Context(Config(n_embd=64, n_layer=3, remat=True), seed=0)
    jax.eval_shape(partial(jt.transformer, cx), random_batch()[0])
    W = cx.variables
    assert all(type(array) is np.ndarray and array.dtype == np.float32 for array in W.values())
    assert (W["h.1.ln_2.weight"] == 1).all() and not W["h.1.mlp.c_fc.bias"].any()
    assert W["h.0.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    for path in "h.0.mlp.c_proj.weight", "h.1.attn.c_proj.weight":
        assert W[path].std() == pytest.approx(0.02 / 6**0.5, rel=0.05)
    for path in "wte.weight", "wpe.weight", "h.1.attn.c_attn.weight":
        assert W[path].std() == pytest.approx(0.02, rel=0.05)
    assert not np.array_equal(W["h.0.mlp.c_fc.weight"], W["h.1.mlp.c_fc.weight"])


@gpt2
def test_the_124m_shape_has_openais_count_of_weights():
    shapes = jt.variable_shapes(
        Config(n_vocab=50257, n_ctx=1024, n_embd=768, n_head=12, n_layer=12)
    )
    assert sum(map(math.prod, shapes.values())) == 124_439_808


def test_a_variable_depends_on_seed_and_path_but_not_on_order():
    def draw(seed, *names):
        cx = Context(TINY, seed=seed)
        return [cx.get_variable(name, (4,), std=1.0).tolist() for name in names][-1]

    assert draw(0, "a") == draw(0, "b", "a") != draw(1, "a")
    assert draw(0, "a") != draw(0, "b")


def test_a_frozen_context_names_the_path_of_a_mistake():
    cx = Context(TINY, random_variables()).scope("h.0").scope("ln_1")
    with pytest.raises(KeyError, match="h.0.ln_1.wieght"):
        cx.get_variable("wieght", (16,))
    with pytest.raises(ValueError, match=r"h.0.ln_1.weight has shape \(16,\), not \(17,\)"):
        cx.get_variable("weight", (17,))


def test_a_context_prints_without_its_arrays():
    for cx in Context(TINY, random_variables()), VariableContext(TINY, cache=random_variables()):
        assert len(repr(cx)) < 400


def test_a_mistake_in_the_settings_names_its_field():
    with pytest.raises(UserError, match="^n_head must divide n_embd"):
        Config(n_head=5)
    with pytest.raises(UserError, match="^batch_size must"):
        Recipe(batch_size=0)


# ---- The model -----------------------------------------------------------------------------------

X_BTD = np.random.default_rng(3).standard_normal((2, 5, 16), np.float32)


def in_scope(path):
    """A context for the scope `path`, and its variables by the rest of their paths."""
    W = random_variables()
    own = {name.removeprefix(f"{path}."): A for name, A in W.items() if name.startswith(path)}
    return Context(TINY, W).scope(path), own


@gpt2
def test_gelu_is_the_tanh_form():
    close(jt.gelu(X_BTD), jax.nn.gelu(X_BTD, approximate=True))


@gpt2
def test_norm_is_layer_norm():
    cx, W = in_scope("ln_f")
    for X in X_BTD, X_BTD / 1000:  # the second is small enough for epsilon to matter
        close(jt.norm(cx, X), jax.nn.standardize(X, epsilon=1e-5) * W["weight"] + W["bias"])


@gpt2
def test_dense_is_a_product_and_a_bias():
    cx, W = in_scope("h.0.mlp.c_fc")
    close(jt.dense(cx, X_BTD, 64), X_BTD @ W["weight"] + W["bias"])


@gpt2
def test_attention_is_jaxs_own():
    QKV = np.random.default_rng(0).standard_normal((3, 2, 4, 5, 8), np.float32)
    for scale in 1, 30:  # at the second, a softmax that is written carelessly overflows
        expected = jax.nn.dot_product_attention(*scale * QKV.swapaxes(2, 3), is_causal=True)
        close(jt.attention(Context(TINY), *scale * QKV), expected.swapaxes(1, 2))


@gpt2
def test_attn_mixes_the_answers_of_its_heads():
    cx, W = in_scope("h.0.attn")
    QKV = (X_BTD @ W["c_attn.weight"] + W["c_attn.bias"]).reshape(2, 5, 3, 2, 8)
    heads = jax.nn.dot_product_attention(*np.moveaxis(QKV, 2, 0), is_causal=True)
    close(jt.attn(cx, X_BTD), heads.reshape(2, 5, 16) @ W["c_proj.weight"] + W["c_proj.bias"])


@gpt2
def test_mlp_widens_bends_and_comes_back():
    cx, W = in_scope("h.0.mlp")
    hidden = jax.nn.gelu(X_BTD @ W["c_fc.weight"] + W["c_fc.bias"])
    close(jt.mlp(cx, X_BTD), hidden @ W["c_proj.weight"] + W["c_proj.bias"])


@gpt2
def test_logits_match_numpy():
    W, (X_bt, _) = random_variables(), random_batch(2)
    close(forward(TINY, W, X_bt), [numpy_gpt2(W, TINY, row) for row in X_bt])


def test_a_token_changes_only_what_comes_after_it():
    X_bt = np.repeat(random_batch(1)[0], 2, axis=0)
    X_bt[1, 9] += 1
    before, after = np.asarray(forward(TINY, random_variables(), X_bt))
    assert (np.abs(before - after).max(-1) > 1e-5).tolist() == [False] * 9 + [True] * 7


def test_more_tokens_than_positions_are_refused():
    with pytest.raises(UserError, match="17 tokens do not fit"):
        forward(TINY, random_variables(), random_batch(1, 17)[0])


@pytest.mark.parametrize("dtype, error", [("float32", 2e-4), ("bfloat16", 0.03)])
def test_shortcuts_change_neither_the_loss_nor_its_gradient(dtype, error):
    config = replace(ONE_LAYER, n_ctx=300, dtype=dtype)  # longer than a block, and no multiple
    W, batch = random_variables(config), random_batch(2, 300)
    every = jt.Shortcuts(*[True] * len(jt.Shortcuts._fields))
    found = jax.jit(lambda W: jt.gradient(VariableContext(config, W, shortcuts=every), *batch))(W)
    plain = jax.jit(lambda W: jt.gradient(Context(config, W), *batch))(W)
    for A, B in zip(jax.tree.leaves(found), jax.tree.leaves(plain), strict=True):
        assert np.linalg.norm(A - B) <= error * np.linalg.norm(B)


def test_dropout_keeps_the_mean_and_differs_by_row_and_place():
    cx = VariableContext(replace(TINY, dropout=0.25), key_b=jax.random.split(jax.random.key(0), 2))
    scopes = cx.scope("h.0.attn"), cx.scope("h.1.attn")
    here, there = (np.asarray(jt.dropout(scope, jnp.ones((2, 5000)))) for scope in scopes)
    assert (here == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert here.mean() == pytest.approx(1, abs=0.03)
    assert (here != there).any() and (here[0] != here[1]).any()
    assert jt.dropout(replace(cx, key_b=None), here) is here


@gpt2
@pytest.mark.parametrize("remat", [False, True])
def test_each_call_of_dropout_has_its_own_mask_and_the_gradient_has_the_same(remat, monkeypatch):
    """Three blocks share a scope, and each keeps a quarter of its input, in two calls."""

    def block(cx, X_btd):
        shared = replace(cx, path="")
        return jt.dropout(shared, jt.dropout(shared, X_btd))

    def twice(cx, X_bt, Y_bt):
        first, second = jt.transformer(cx, X_bt), jt.transformer(cx, X_bt)
        return {"loss": first.sum(), "first": first, "second": second}

    monkeypatch.setattr(jt, "embed", lambda cx, X_bt: cx.variables["ones"])
    monkeypatch.setattr(jt, "block", block)
    monkeypatch.setattr(jt, "unembed", lambda cx, X_btd: X_btd)
    config, W = replace(TINY, n_layer=3, dropout=0.5, remat=remat), {"ones": jnp.ones((1, 99_999))}
    new_context = partial(Context, config, W, key_b=jax.random.split(jax.random.key(0), 1))
    value, grads = jt.gradient(new_context(), None, None, loss_fn=twice)
    assert (value["first"] > 0).mean() == pytest.approx(1 / 64, rel=0.1)
    assert (value["first"] * value["second"] > 0).mean() < 0.001
    for same in grads["ones"], jt.transformer(new_context(), None):
        close(same, value["first"])


@gpt2
def test_dropout_comes_where_gpt2_has_it(monkeypatch):
    def squeeze(X):  # it is not random, but it shows if it is moved past any other step
        return X / (1 + abs(X))

    monkeypatch.setattr(jt, "dropout", lambda cx, X: squeeze(X))
    W, (X_bt, _) = random_variables(), random_batch(1)
    close(forward(TINY, W, X_bt)[0], numpy_gpt2(W, TINY, X_bt[0], squeeze))


def test_dropout_leaves_the_mean_of_blocked_attention_as_it_was():
    QKV = np.random.default_rng(0).random((3, 1, 1, 300, 4), np.float32).repeat(64, axis=1)
    cx = VariableContext(replace(TINY, dropout=0.2))
    training = replace(cx, key_b=jax.random.split(jax.random.key(0), 64))
    thinned = jax.jit(partial(jt.blocked_attention, training))(*QKV)
    whole = jax.jit(partial(jt.attention, cx))(*QKV)
    close(thinned.mean(0), whole[0], atol=0.15)
    assert (thinned.std(0) > 0).all()


def test_a_function_that_is_replaced_takes_effect_at_the_next_call(monkeypatch):
    W, real = random_variables(ONE_LAYER), jt.attention
    X_bt, Y_bt = TOKENS[None, :16], TOKENS[None, 1:17]

    def results():
        how = Recipe(batch_size=1), lambda row_b: (X_bt, Y_bt), mesh_of(1), jt.init_state(W)
        trained = next(jt.train(ONE_LAYER, *how))[1]["loss"]
        scored = jt.evaluate(ONE_LAYER, W, TOKENS[:17], mesh=mesh_of(1))
        sampled = next(jt.generate(ONE_LAYER, W, X_bt[0], temperature=0))
        plain = jax.jit(lambda W: jt.loss(Context(ONE_LAYER, W), X_bt, Y_bt))(W)
        logits_btv = forward(ONE_LAYER, W, X_bt)
        close([trained, scored], [plain, jt.cross_entropy(logits_btv, Y_bt).mean()])
        assert sampled == logits_btv[0, -1].argmax()
        return sampled

    before = results()
    monkeypatch.setattr(jt, "attention", lambda cx, Q, K, V: real(cx, Q, K, V) + 9 * Q)
    assert results() != before


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in (getattr(value, "jaxpr", value) for value in equation.params.values()):
            if hasattr(inner, "eqns"):
                yield from equations(inner)


@gpt2
def test_bfloat16_is_for_matmuls_and_everything_delicate_is_float32():
    config, W = replace(TINY, dtype="bfloat16"), random_variables()
    X_bt, Y_bt = random_batch()
    traced = jax.make_jaxpr(lambda W: jt.loss(VariableContext(config, W), X_bt, Y_bt))(W)
    seen = {}
    for equation in equations(traced.jaxpr):
        dtypes = seen.setdefault(equation.primitive.name, set())
        dtypes |= {str(variable.aval.dtype) for variable in equation.invars}
    assert seen["dot_general"] == {"bfloat16"}
    assert seen["exp"] == seen["log"] == seen["rsqrt"] == {"float32"}
    assert "bfloat16" not in seen["reduce_sum"]
    state, metrics = jt.train_step(jt.init_state(W), (X_bt, Y_bt), config, Recipe(), mesh_of(1))
    assert {str(A.dtype) for A in jax.tree.leaves((state[1:], metrics))} == {"float32"}
    exact = np.mean(
        [numpy_surprises(W, TINY, np.r_[x, y[-1]]) for x, y in zip(X_bt, Y_bt, strict=True)]
    )
    assert metrics["loss"] == pytest.approx(exact, rel=0.01)


@gpt2
def test_bfloat16_scores_logits_that_lie_far_from_zero():
    """As GPT-2's do: all its token vectors share a large part."""
    W, ids = random_variables(), TOKENS[:17]
    W["wte.weight"] += 30 * np.sign(W["ln_f.bias"])
    W["wpe.weight"] -= 30 * np.sign(W["ln_f.bias"])
    assert abs(numpy_gpt2(W, TINY, ids[:-1])).mean() > 100
    cx = VariableContext(replace(TINY, dtype="bfloat16"), W)
    found = jt.surprises(cx, ids[None, :-1], ids[None, 1:])
    close(found[0], numpy_surprises(W, TINY, ids), atol=0.06)


@gpt2
def test_in_bfloat16_the_gradient_of_a_bias_is_summed_in_float32():
    cx, X = VariableContext(TINY, {"weight": np.ones((1, 1), "f")}), jnp.ones((999, 1), "bfloat16")

    def total(bias):
        return jt.dense(replace(cx, variables=cx.variables | {"bias": bias}), X, 1).sum(dtype="f")

    assert jax.grad(total)(jnp.zeros(1)).tolist() == [999]  # bfloat16 has no 999


@gpt2
def test_a_score_never_rounds_its_logits():
    config = replace(ONE_LAYER, dtype="bfloat16")
    traced = jax.make_jaxpr(partial(jt.score, config=config))(random_variables(), *random_batch())
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert products[-1].outvars[0].aval.dtype == np.float32


@pytest.mark.parametrize("kind", [Context, VariableContext])
def test_float32_asks_for_float32_products_in_gradients_and_scores(kind):
    cx = kind(ONE_LAYER, random_variables(ONE_LAYER))

    def both(*batch):
        return jt.gradient(cx, *batch), jt.score(cx.variables, *batch, ONE_LAYER)

    traced = jax.make_jaxpr(both)(*random_batch())
    products = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in products} == {(jax.lax.Precision.HIGHEST,) * 2}


@gpt2
def test_activations_are_the_steps_of_the_computation():
    config = replace(TINY, n_ctx=300, remat=True)
    W, (X_bt, _) = random_variables(config), random_batch(1, 300)
    found = jax.jit(partial(jt.activations, config))(W, X_bt)
    close(found["embedding"], W["wte.weight"][X_bt] + W["wpe.weight"])
    Q, K, V = (np.float64(found[f"h.1.attn.{name}"]) for name in ("queries", "keys", "values"))
    exps = np.tril(np.exp(Q @ K.swapaxes(2, 3) / np.sqrt(8)))
    close(found["h.1.attn.probabilities"], exps / exps.sum(-1, keepdims=True))
    close(found["h.1.attn.heads"], exps @ V / exps.sum(-1, keepdims=True))
    close(found["logits"][0], numpy_gpt2(W, config, X_bt[0]))
    assert found["h.0.mlp.hidden"].shape == (1, 300, 64)
    close(found["h.1.attn.scores"], Q @ K.swapaxes(2, 3) / np.sqrt(8))
    outputs = [found[f"h.{i}.{part}.output"] for i in range(2) for part in ("attn", "mlp")]
    close(found["h.1.residual"], found["embedding"] + sum(outputs))


@gpt2
def test_knocking_out_a_head_is_like_cutting_its_weights():
    W, (X_bt, _) = random_variables(), random_batch()
    edits = {"h.0.attn.probabilities": lambda P_bhts: P_bhts.at[:, 1].set(0)}
    found = jt.activations(TINY, W, X_bt, edits)
    W["h.0.attn.c_proj.weight"][8:] = 0
    close(found["logits"][0], numpy_gpt2(W, TINY, X_bt[0]))
    with pytest.raises(UserError, match="h.2.residual"):
        jt.activations(TINY, W, X_bt, {"h.2.residual": abs})
    with pytest.raises(UserError, match="0 to 256"):
        jt.activations(TINY, W, [[1, -1]])
    for ids in [1, 2], [[1, 2], [3]]:
        with pytest.raises(UserError, match="rows of one length"):
            jt.activations(TINY, W, ids)


# ---- Learning ------------------------------------------------------------------------------------


def test_cross_entropy_is_minus_the_log_of_the_targets_probability():
    logits_btv = np.log([[[1, 3], [4, 1], [1, 1]]]) + 100
    close(jt.cross_entropy(logits_btv, np.array([[1, 1, -1]])), -np.log([[3 / 4, 1 / 5, 1]]))


@gpt2
def test_loss_matches_numpy_and_ignores_padding():
    W, (X_bt, Y_bt) = random_variables(), random_batch(1)
    expected = numpy_surprises(W, TINY, np.r_[X_bt[0], Y_bt[0, -1]])
    score = jax.jit(lambda Y_bt: jt.loss(VariableContext(TINY, W), X_bt, Y_bt))
    close(score(Y_bt), expected.mean())
    masked_bt = np.where(np.arange(16) < 5, Y_bt, -1)
    close(score(masked_bt), expected[:5].mean())
    close(jt.surprises(VariableContext(TINY, W), X_bt, masked_bt)[0], [*expected[:5], *[0] * 11])


def test_the_gradient_predicts_a_small_change_of_the_loss():
    W, batch = random_variables(ONE_LAYER), random_batch()
    gradient = jax.jit(lambda W: jt.gradient(Context(ONE_LAYER, W), *batch))
    _, grads = gradient(W)
    up, down = (gradient({p: W[p] + h * grads[p] for p in W})[0] for h in (0.01, -0.01))
    close((up - down) / 0.02, sum((G**2).sum() for G in grads.values()), rtol=0.01)


@gpt2
def test_every_variables_gradient_is_the_slope_of_numpys_loss():
    W, ids, rng = random_variables(), TOKENS[:17], np.random.default_rng(0)
    _, grads = jax.jit(lambda W: jt.gradient(Context(TINY, W), ids[None, :-1], ids[None, 1:]))(W)
    for path in W:
        nudge = 1e-6 * rng.standard_normal(W[path].shape)
        up, down = (numpy_surprises(W | {path: W[path] + h}, TINY, ids) for h in (nudge, -nudge))
        slope = (up - down).mean() / 2e-6
        assert (grads[path] * nudge).sum() / 1e-6 == pytest.approx(slope, rel=2e-3), path


@gpt2
@pytest.mark.parametrize(
    "warmup, expected",
    [(2, [0.5, 1, 1, 0.5]), (0, [1, 1, 1, 0.8, 0.4]), (10, [0.1, 0.2, 0.3, 0.4])],
)
def test_schedule(warmup, expected):
    recipe = Recipe(steps=len(expected), warmup=warmup, lr=1.0)
    close([jt.learning_rate(step, recipe) for step in range(1, recipe.steps + 1)], expected)


def test_the_longest_run_overflows_nothing():
    recipe = Recipe(steps=2**31 - 1, lr=1.0)
    assert jt.learning_rate(jnp.int32(100), recipe) == jt.learning_rate(100, recipe) > 0


def test_the_rate_is_never_negative():
    assert [jt.learning_rate(step, Recipe(steps=4)) for step in (5, 6, 1000)] == [0, 0, 0]


@gpt2
def test_adamw_matches_numpy():
    rng = np.random.default_rng(0)
    recipe = Recipe(steps=4, warmup=2, lr=0.1, beta1=0.8, beta2=0.9, weight_decay=0.5, clip=2.0)
    W = {"matrix": rng.normal(size=(3, 2)), "gain": rng.normal(size=2)}
    state = jt.init_state(jax.tree.map(jnp.asarray, W))
    m, v = dict.fromkeys(W, 0), dict.fromkeys(W, 0)
    for t, lr, scale in (1, 0.05, 1e-8), (2, 0.1, 0.1), (3, 0.1, 9.0), (4, 0.05, 0.01):
        G = {path: scale * rng.normal(size=A.shape) for path, A in W.items()}  # 9 gets clipped
        state, metrics = jt.adamw(state, jax.tree.map(jnp.asarray, G), recipe)
        close([metrics["grad_norm"], metrics["lr"]], [numpy_adamw(W, m, v, G, t, lr, recipe), lr])
        jax.tree.map(close, state.variables, W)


def test_part_one_uses_no_name_from_later():
    source, names = Path(jt.__file__).read_text("utf-8").split("PART TWO")[0], {}
    codes = [compile(source, "part_one.py", "exec")]
    exec(codes[0], names)
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, type(code))]
        used = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
        assert used <= {*names, *vars(builtins)}
    assert "simplest_run" in names and "tpu_utils" not in names


def simplest_run_observed(monkeypatch, config, recipe):
    """Gives the context and the input of each step and of each new token, and the sample."""
    steps, tokens, real = [], [], jt.transformer

    @jax.jit
    def gradient(W, key_b, *batch, real=jt.gradient):
        return real(Context(config, W, key_b=key_b), *batch)

    def on_step(cx, *batch):
        steps.append((cx, batch))
        return gradient(cx.variables, cx.key_b, *batch)

    def on_call(cx, X_bt):
        if len(X_bt) > 1:
            return real(cx, X_bt)
        tokens.append((cx, X_bt))
        is_last_1t1 = np.arange(16).reshape(1, 16, 1) == 15
        return is_last_1t1 * 0.8 * np.log([1, 9, *[1e-9] * 254, 99])

    monkeypatch.setattr(jt, "gradient", on_step)
    monkeypatch.setattr(jt, "transformer", on_call)
    sample = jt.simplest_run(TEXT, config, recipe)
    monkeypatch.undo()
    return steps, tokens, sample


def test_simplest_run_trains_with_dropout_and_samples_without(monkeypatch):
    config, recipe = replace(ONE_LAYER, dropout=0.5), Recipe(steps=3, batch_size=2)
    steps, tokens, sample = simplest_run_observed(monkeypatch, config, recipe)
    keys = np.concatenate([jax.random.key_data(cx.key_b) for cx, _ in steps])
    assert len(np.unique(keys, axis=0)) == 6 and all(cx.key_b is None for cx, _ in tokens)
    for _, (X_bt, Y_bt) in steps:
        assert bytes([*X_bt[0], Y_bt[0, -1]]) in TEXT and (X_bt[:, 1:] == Y_bt[:, :-1]).all()
    assert sample.count(0) + sample.count(1) == 200 and 170 < sample.count(1) < 190  # 9 to 1
    assert bytes(tokens[-1][1][0].tolist()) == sample[-17:-1]


def test_a_gradient_needs_its_variables_made_first():
    W = random_variables(ONE_LAYER)
    jax.eval_shape(lambda: jt.gradient(Context(ONE_LAYER, W, seed=0), *random_batch()))
    del W["ln_f.weight"]
    for some in {}, W:
        with pytest.raises(UserError, match="must be made first"):
            jax.eval_shape(partial(jt.gradient, Context(ONE_LAYER, some, seed=0)), *random_batch())


def test_the_simplest_rows_begin_anywhere_in_the_text():
    how = replace(TINY, n_ctx=2), Recipe(batch_size=50), np.random.default_rng(0)
    X_bt, Y_bt = jt.simplest_rows(b"\0abc", *how)
    pairs = {(bytes(x), bytes(y)) for x, y in zip(X_bt.tolist(), Y_bt.tolist(), strict=True)}
    assert pairs == {(b"\0a", b"ab"), (b"ab", b"bc")}


def test_with_its_jit_part_one_learns_a_text_and_hands_over_weights_and_losses():
    source, one = Path(jt.__file__).read_text("utf-8").split("PART TWO")[0], {}
    exec(source.replace("# @partial(jax.jit", "@partial(jax.jit"), one)
    assert hasattr(one["simplest_update"], "lower")
    config, text = one["Config"](**vars(ONE_LAYER)), b"abcd" * 9
    recipe = one["Recipe"](steps=60, batch_size=4, lr=0.03, warmup=5)
    W, losses = one["simplest_train"](text, config, recipe)
    assert len(losses) == 60 and type(losses[0]) is float and losses[0] > 4 > 0.3 > losses[-1]
    for prompt, more in (b"ab", b"cda"), (b"abc", b"dab"), (text, b"abc"):
        assert one["simplest_sample"](config, W, prompt, tokens=3, temperature=0) == more


def test_the_simplest_sample_feeds_one_shape_and_reads_the_last_real_position(monkeypatch):
    fed = []

    def transformer(cx, X_bt):  # byte n is followed by n + 1, but token 256 is likelier still
        fed.append(X_bt.shape)
        return np.eye(257)[np.asarray(X_bt) + 1] + 9 * np.eye(257)[256]

    monkeypatch.setattr(jt, "transformer", transformer)
    draw = partial(jt.simplest_sample, TINY, {})
    assert draw(b"\0", tokens=30, temperature=0) == bytes(range(1, 31))
    assert set(fed) == {(1, 16)} and draw(b"a", tokens=0) == b""
    assert draw(b"a") == draw(b"a") != draw(b"a", rng=np.random.default_rng(1))


def test_part_one_says_what_is_wrong_with_its_input():
    for call, cause in [
        (partial(jt.simplest_run, "a str" * 9, TINY, Recipe()), "encode"),
        (partial(jt.simplest_train, TEXT[:16], TINY, Recipe()), "more than 16"),
        (partial(jt.simplest_train, TEXT, replace(TINY, n_vocab=255), Recipe()), "at least 256"),
        (partial(jt.simplest_sample, TINY, {}, "a str"), "encode"),
        (partial(jt.simplest_sample, TINY, {}, b""), "at least one byte"),
        (partial(jt.simplest_sample, TINY, {}, b"a", temperature=-1), "temperature"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()


# ---- The training step ---------------------------------------------------------------------------

CUT = jt.Shortcuts(cut=True)
compiled_gradients = jax.jit(jt.loss_and_gradients, static_argnums=(2, 3, 4, 5, 6))


def raw_gradients(state, batch, config, recipe, mesh, loss_fn=None, shortcuts=CUT):
    return compiled_gradients(state, batch, config, recipe, mesh, loss_fn, shortcuts)


def masked_batch():
    """Its rows have from no targets to 16."""
    X_bt, Y_bt = random_batch()
    return X_bt, np.where(np.arange(16) < np.c_[[0, 2, 10, 16, 0, 0, 1, 16]], Y_bt, -1)


@pytest.fixture(scope="module")
def true_gradients():
    score = jax.value_and_grad(lambda W: jt.loss(VariableContext(ONE_LAYER, W), *masked_batch()))
    return jax.jit(score)(random_variables(ONE_LAYER))


@pytest.mark.parametrize(
    "devices, accumulate, remat", [(1, 1, False), (2, 1, False), (8, 1, False), (2, 4, True)]
)
def test_raw_gradients_do_not_depend_on_how_the_work_is_cut(
    true_gradients, devices, accumulate, remat
):
    state, config = jt.init_state(random_variables(ONE_LAYER)), replace(ONE_LAYER, remat=remat)
    found = raw_gradients(
        state, masked_batch(), config, Recipe(accumulate=accumulate), mesh_of(devices)
    )
    jax.tree.map(close, found, true_gradients)


def by_rows(cx, X_bt, Y_bt, more):
    """A loss that is a mean over rows, however many targets each has."""
    total_b = jt.surprises(cx, X_bt, Y_bt).sum(1)
    loss = (more["weight_b"] * total_b).mean()
    return {"loss": loss, "vector": total_b.mean() * np.arange(2), "count": len(X_bt)}


@pytest.mark.parametrize("devices, accumulate", [(1, 1), (4, 2)])
def test_a_loss_with_its_own_count_does_not_depend_on_how_the_work_is_cut(devices, accumulate):
    W, batch = random_variables(ONE_LAYER), (*masked_batch(), {"weight_b": np.linspace(0, 1, 8)})
    value = by_rows(Context(ONE_LAYER, W), *batch)
    grads = jax.jit(jax.grad(lambda W: by_rows(Context(ONE_LAYER, W), *batch)["loss"]))(W)
    how = Recipe(accumulate=accumulate), mesh_of(devices), by_rows
    found = raw_gradients(jt.init_state(W), batch, ONE_LAYER, *how)
    jax.tree.map(close, found, ({"loss": value["loss"], "vector": value["vector"]}, grads))


@gpt2
def test_whole_steps_are_numpys_adamw_with_clipping_and_decay():
    recipe = Recipe(steps=3, warmup=2, lr=0.03, weight_decay=2.0, clip=0.1, accumulate=2)
    W = random_variables(ONE_LAYER)
    state, m, v = jt.init_state(W), dict.fromkeys(W, 0), dict.fromkeys(W, 0)
    gradient = jax.jit(lambda W, *batch: jt.gradient(Context(ONE_LAYER, W), *batch))
    for t, lr in (1, 0.015), (2, 0.03), (3, 0.02):
        batch = masked_batch() if t == 2 else random_batch()
        W = tpu_utils.to_host(state.variables)
        value, G = gradient(W, *batch)
        norm = numpy_adamw(W, m, v, G, t, lr, recipe)
        state, metrics = jt.train_step(state, batch, ONE_LAYER, recipe, mesh_of(2), None, CUT)
        close([metrics["loss"], metrics["grad_norm"], state.step], [value, norm, t])
        assert norm > 2 * recipe.clip
        for path in W:
            close(state.mean[path], m[path], atol=1e-8)
            close(state.square[path], v[path], atol=1e-14, rtol=0.01)
            close(state.variables[path], W[path], atol=0.002 if "c_attn.bias" in path else 1e-4)


def test_a_batch_without_targets_teaches_nothing():
    state, (X_bt, Y_bt) = jt.init_state(random_variables(ONE_LAYER)), random_batch()
    how = state, (X_bt, np.full_like(Y_bt, -1)), ONE_LAYER, Recipe(), mesh_of(2)
    found = raw_gradients(*how), raw_gradients(*how, shortcuts=jt.Shortcuts())[1]
    assert not any(A.any() for A in jax.tree.leaves(found))


def test_one_target_on_eight_devices_counts_as_it_does_on_one():
    W, (X_bt, Y_bt) = random_variables(ONE_LAYER), random_batch()
    batch = X_bt, np.full_like(Y_bt, -1)
    batch[1][3, 5] = 0  # token 0 is a target like any other
    found, _ = raw_gradients(jt.init_state(W), batch, ONE_LAYER, Recipe(), mesh_of(8))
    close(found, jax.jit(partial(jt.loss, Context(ONE_LAYER, W)))(*batch))
    assert found > 1


def test_the_step_takes_only_the_shortcuts_that_it_is_given(monkeypatch):
    config, seen, real = replace(ONE_LAYER, n_ctx=256), [], jt.attention
    state, batch = jt.init_state(random_variables(config)), random_batch(4, 256)

    def attention(cx, Q_bhtk, K_bhsk, V_bhsk):
        seen.append(K_bhsk.shape[0::2])  # the rows and the keys
        return real(cx, Q_bhtk, K_bhsk, V_bhsk)

    monkeypatch.setattr(jt, "attention", attention)
    how = state, batch, config, Recipe(accumulate=2), mesh_of(2)
    jt.train_step.trace(*how)
    jt.train_step.trace(*how, shortcuts=jt.Shortcuts(blocked=True, cut=True))
    assert seen == [(4, 256), (1, 128), (1, 256)]


def test_remat_and_accumulation_each_save_memory():
    config = replace(TINY, n_vocab=4, n_layer=4, n_ctx=64)
    state, X_bt = jt.init_state(random_variables(config)), np.zeros((32, 64), np.int32)

    def traced(config, recipe):
        step = partial(raw_gradients, config=config, recipe=recipe, mesh=mesh_of(1))
        return list(equations(jax.make_jaxpr(step)(state, (X_bt, X_bt)).jaxpr))

    def largest(steps):
        return max(out.aval.size for equation in steps for out in equation.outvars)

    def softmaxes(steps):
        return [equation.primitive.name for equation in steps].count("exp")

    plain = traced(config, Recipe())
    assert largest(traced(config, Recipe(accumulate=4))) == largest(plain) // 4
    assert softmaxes(traced(replace(config, remat=True), Recipe())) > softmaxes(plain)


def test_dropout_differs_by_step_and_seed_but_not_with_accumulation_or_remat():
    state, config = jt.init_state(random_variables(ONE_LAYER)), replace(ONE_LAYER, dropout=0.3)
    rest = Recipe(), mesh_of(2)
    first = raw_gradients(state, random_batch(), config, *rest)
    later = raw_gradients(state._replace(step=np.int32(1)), random_batch(), config, *rest)
    reseeded = raw_gradients(state, random_batch(), config, Recipe(seed=1), mesh_of(2))
    assert abs(first[0] - later[0]) > 1e-4 and abs(first[0] - reseeded[0]) > 1e-4
    saving = replace(config, remat=True), Recipe(accumulate=2), mesh_of(2)
    jax.tree.map(close, raw_gradients(state, random_batch(), *saving), first)


def test_each_row_of_a_step_has_its_own_dropout_mask():
    state, config = jt.init_state(random_variables(ONE_LAYER)), replace(ONE_LAYER, dropout=0.3)
    X_bt, Y_bt = (A.repeat(2, axis=0) for A in random_batch(1))
    first, second = (
        raw_gradients(state, (X_bt, np.where(kept, Y_bt, -1)), config, Recipe(), mesh_of(1))[0]
        for kept in (np.c_[[True, False]], np.c_[[False, True]])
    )
    assert abs(first - second) > 1e-4


def test_every_device_gets_its_own_rows_and_its_own_key():
    def report(shared, rows, key):
        mine = jnp.arange(8) == jax.lax.axis_index("data")
        return 8 * mine * (shared + rows.sum()), 8 * mine * jax.random.bits(key, dtype="uint16")

    rows = tpu_utils.shard_rows(lambda items: 1.0 * items, np.arange(16), mesh_of(8))
    sums, draws = jax.jit(tpu_utils.data_parallel(report, mesh_of(8)))(100, rows, jax.random.key(0))
    assert sums.tolist() == [101, 105, 109, 113, 117, 121, 125, 129]
    assert len(set(draws.tolist())) == 8


@pytest.fixture
def traces(monkeypatch):
    """The shape of the input, each time that Python runs the model on real variables."""
    shapes, real = [], jt.transformer
    jt.train_step.clear_cache()

    def transformer(cx, X_bt):
        shapes.extend([X_bt.shape] * (type(cx) is VariableContext))
        return real(cx, X_bt)

    monkeypatch.setattr(jt, "transformer", transformer)
    return shapes


def test_the_step_compiles_once_donates_and_learns(traces):
    mesh, losses = mesh_of(2), []
    state = tpu_utils.replicate(jt.init_state(random_variables(ONE_LAYER)), mesh)
    traces.clear()
    for _ in range(5):
        old = state
        state, metrics = jt.train_step(state, random_batch(), ONE_LAYER, Recipe(warmup=0), mesh)
        losses.append(float(metrics["loss"]))
        assert all(array.is_deleted() for array in jax.tree.leaves(old))
    assert traces == [(8, 16)] and losses == sorted(set(losses), reverse=True)


def test_a_step_leaves_the_callers_variables_alive():
    mesh = mesh_of(2)
    W = tpu_utils.replicate(random_variables(ONE_LAYER), mesh)
    jt.train_step(jt.init_state(W), random_batch(), ONE_LAYER, Recipe(warmup=0), mesh)
    np.testing.assert_equal(jax.device_get(W), random_variables(ONE_LAYER))


def test_a_state_that_holds_random_keys_goes_to_the_devices_and_back():
    keys = {"one": jax.random.key(1), "many": jax.random.split(jax.random.key(2, impl="rbg"), 8)}
    mesh = mesh_of(4)
    cut = tpu_utils.place(keys, tpu_utils.shardings(keys, mesh, cut=True))
    assert cut["many"].addressable_data(0).shape == (2,)
    for placed in tpu_utils.replicate(keys, mesh), cut:
        back = tpu_utils.to_host(placed)
        jax.tree.map(lambda key: key.delete(), placed)  # as a step that overwrites them does
        assert all((back[name] == keys[name]).all() for name in keys)


def test_a_mesh_takes_a_list_or_an_array_of_devices():
    assert tpu_utils.make_mesh(np.array(jax.devices()[:2])) == mesh_of(2) != tpu_utils.make_mesh()


def test_a_key_depends_on_each_label_and_on_their_order():
    def draw(*labels):
        return int(jax.random.bits(tpu_utils.fold_key(jax.random.key(0), *labels)))

    assert len({draw(), draw(1), draw(2), draw(1, 2), draw(2, 1), draw("a"), draw("b")}) == 7
    assert draw(3, "a") == draw(jnp.int32(3), "a")


# ---- The training loop ---------------------------------------------------------------------------


RECIPE = Recipe(steps=6, batch_size=8, warmup=0, lr=0.01)


def losses(*arguments, **more):
    return [float(metrics["loss"]) for _, metrics in jt.train(ONE_LAYER, *arguments, **more)]


def test_a_window_has_the_next_tokens_as_targets_and_padding_at_the_end():
    X_bt, Y_bt = jt.windows(replace(TINY, n_ctx=3), np.arange(10, 16), np.array([0, 3, 9]))
    assert X_bt[:2, :2].tolist() == [[10, 11], [13, 14]]
    assert Y_bt.tolist() == [[11, 12, 13], [14, 15, -1], [-1, -1, -1]]


def test_batches_cover_the_whole_text_and_depend_on_step_and_seed():
    starts = [jt.batch_starts(step, 40, TINY, RECIPE) for step in range(6)]
    assert set(np.ravel(starts)) == set(range(40 - 16))
    assert (starts[0] != starts[1]).any()
    assert (starts[0] != jt.batch_starts(0, 40, TINY, replace(RECIPE, seed=1))).any()


def ragged_rows(row_b):
    X_bt = (row_b[:, None] + np.arange(16)) % 257
    return X_bt, np.where(np.arange(16) <= row_b[:, None] * 2, X_bt, -1)


def first_metrics(loss, devices=1, accumulate=1, rows=ragged_rows):
    recipe = Recipe(steps=1, batch_size=8, accumulate=accumulate)
    return next(jt.train(ONE_LAYER, recipe, rows, mesh_of(devices), loss=loss))[1]


def by_row(cx, X_bt, Y_bt):
    """Any loss of each row will do, and this one is quick to compile."""
    return ((cx.get_variable("w", (), 1.0) * X_bt + Y_bt) * (Y_bt >= 0)).sum(1) / 100


def labelled_rows(row_b):
    return ragged_rows(row_b)[0], np.full((len(row_b), 16), -1), row_b % 3


def masked_rows(row_b):
    return *ragged_rows(row_b), ragged_rows(row_b)[1] >= 5


OWN_LOSSES = {  # the rows, the loss, and whether it can be cut into parts
    "targets": (ragged_rows, lambda cx, X, Y: by_row(cx, X, Y).sum() / (Y >= 0).sum(), True),
    "rows": (ragged_rows, lambda *batch: by_row(*batch).mean(), True),
    "labels": (labelled_rows, lambda cx, X, Y, L: ((by_row(cx, X, X) - L) ** 2).mean(), True),
    "a sum": (ragged_rows, lambda *batch: by_row(*batch).sum(), False),
    "contrast": (ragged_rows, lambda *batch: jax.nn.logsumexp(by_row(*batch)), False),
    "a mask": (masked_rows, lambda cx, X, Y, M: by_row(cx, X * M, X).sum() / M.sum(), False),
    "groups": (ragged_rows, lambda *batch: by_row(*batch).reshape(2, -1).var(1).mean(), False),
}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_loss_of_our_own_gives_its_plain_value_or_refuses_to_be_cut(name):
    rows, loss, can_be_cut = OWN_LOSSES[name]
    plain = jax.value_and_grad(lambda W: loss(Context(TINY, W), *rows(np.arange(8))))
    value, grads = plain({"w": jnp.ones(())})
    for devices, accumulate in [(4, 1), (2, 2)][: 1 + can_be_cut]:
        metrics = first_metrics(loss, devices, accumulate, rows)
        close([metrics["loss"], metrics["grad_norm"]], [value, abs(grads["w"])])
    if not can_be_cut:
        with pytest.raises(UserError, match="accumulate.*count"):
            first_metrics(loss, 2, 2, rows)


def test_a_count_lets_any_loss_be_cut_and_a_count_of_nan_shows():
    def spread(*batch):
        return {"loss": by_row(*batch).var(), "count": 1}

    each_b = by_row(Context(TINY, seed=0), *ragged_rows(np.arange(8)))
    close(first_metrics(spread, devices=4)["loss"], each_b.var())
    close(first_metrics(spread, accumulate=2)["loss"], each_b.reshape(2, 4).var(1).mean())
    assert np.isnan(first_metrics(lambda *batch: spread(*batch) | {"count": np.nan})["loss"])


def test_the_devices_share_the_work_of_a_loss_that_sees_the_whole_batch():
    def flops(devices):
        mesh, state = mesh_of(devices), jt.init_state(random_variables(ONE_LAYER))
        batch = tpu_utils.shard_rows(lambda row_b: random_batch(32), np.arange(32), mesh)
        step = compiled_gradients.lower(state, batch, ONE_LAYER, Recipe(), mesh, jt.loss)
        return step.compile().cost_analysis()["flops"]

    assert flops(4) < 0.3 * flops(1)


def test_a_loss_reads_its_globals_anew_in_each_run():
    def loss(*batch):
        return {"loss": beta * by_row(*batch).mean(), "count": len(batch[1])}

    beta = 1
    first = first_metrics(loss)["loss"]
    beta = 10
    close(first_metrics(loss)["loss"], 10 * first)


def test_a_host_that_asks_for_some_rows_gets_those(monkeypatch):
    found = []

    def shard_rows(load, row_b, mesh):
        found.extend([load(row_b), load(row_b[5:])])
        raise InterruptedError

    monkeypatch.setattr(tpu_utils, "shard_rows", shard_rows)
    with pytest.raises(InterruptedError):
        losses(RECIPE, TOKENS, mesh_of(1), jt.init_state({})._replace(step=np.int32(2)))
    starts_b = jt.batch_starts(2, 300, TINY, RECIPE)
    np.testing.assert_equal(found[0], jt.windows(TINY, TOKENS, starts_b))
    np.testing.assert_equal(found[1], [A[5:] for A in found[0]])


def test_the_plain_call_has_numbers_even_with_remat(monkeypatch):
    W, seen = random_variables(ONE_LAYER), []
    monkeypatch.setattr(jt, "block", lambda cx, X_btd: seen.append(X_btd) or X_btd)
    jt.plain_call(replace(ONE_LAYER, remat=True), W, random_batch())
    assert np.isfinite(np.asarray(seen[0])).all()


def test_the_loop_calls_loss_plainly_once_and_then_compiles_once(traces):
    assert len(losses(RECIPE, TOKENS, mesh_of(1))) == 6
    assert traces == [(8, 16), (8, 16)]


def test_the_loop_goes_on_from_a_state_and_leaves_it_alive():
    whole = losses(RECIPE, TOKENS, mesh_of(2))
    loop = jt.train(ONE_LAYER, RECIPE, TOKENS, mesh_of(2))
    state = [next(loop) for _ in range(2)][-1][0]
    for tokens in TOKENS.astype(np.uint16), jnp.array(TOKENS), TOKENS.tolist():
        assert losses(RECIPE, tokens, mesh_of(2), state) == whole[2:]
    assert losses(RECIPE, TOKENS, mesh_of(2), state._replace(step=np.int32(6))) == []


@gpt2
def test_the_loop_learns_what_simplest_run_does_from_the_same_rows(monkeypatch):
    recipe = replace(RECIPE, seed=1)
    steps, tokens, _ = simplest_run_observed(monkeypatch, ONE_LAYER, recipe)
    updates = jt.train(ONE_LAYER, recipe, lambda row_b: steps[row_b[0] // 8][1], mesh_of(2))
    fast, plain = list(updates)[-1][0].variables, tokens[0][0].variables
    close(*(forward(ONE_LAYER, W, TOKENS[None, :16]) for W in (fast, plain)), atol=1e-3)


def test_the_seed_decides_the_first_weights():
    def first_loss(seed):
        return losses(replace(RECIPE, steps=1, seed=seed), lambda row_b: random_batch(), mesh_of(2))

    assert first_loss(0) != first_loss(1)


def test_rows_from_a_function_are_numbered_over_the_whole_run():
    starts = np.concatenate([jt.batch_starts(step, 300, TINY, RECIPE) for step in range(6)])
    own = losses(RECIPE, lambda row_b: jt.windows(TINY, TOKENS, starts[row_b]), mesh_of(2))
    assert own == losses(RECIPE, TOKENS, mesh_of(2))
    X_bt, Y_bt = random_batch()
    for batch, cause in ((X_bt, Y_bt - 300), "from -1"), ((X_bt, Y_bt[:, :1]), "shape"):
        with pytest.raises(UserError, match=cause):
            losses(RECIPE, lambda row_b, batch=batch: batch, mesh_of(2))


def test_the_loop_lowers_a_loss_of_our_own_and_reports_its_numbers():
    def toward(cx, X_bt, Y_bt, goal_b):
        mine = cx.get_variable("mine", ())
        return {"loss": ((mine - goal_b) ** 2).mean(), "goal": goal_b.mean()}

    def updates(goals):
        recipe = replace(RECIPE, weight_decay=0.0)
        return jt.train(TINY, recipe, lambda row_b: (*masked_batch(), goals(row_b)), loss=toward)

    state, metrics = list(updates(lambda row_b: 1.0 * row_b))[-1]
    assert state.variables["mine"] > 0.01 and "grad_norm" in metrics
    close(metrics["goal"], 43.5)
    for wrong in 1.0, np.ones(16), np.ones((1, 8)):
        with pytest.raises(UserError, match="needs 8 rows"):
            next(updates(lambda row_b, wrong=wrong: {"goals": wrong}))


def test_a_share_of_adams_state_on_each_device_changes_no_loss():
    sharded = replace(RECIPE, shard_adam=True)
    close(losses(sharded, TOKENS, mesh_of(8)), losses(RECIPE, TOKENS, mesh_of(2)))
    for state, _ in jt.train(ONE_LAYER, sharded, TOKENS, mesh_of(8)):
        assert all(W.is_fully_replicated for W in state.variables.values())
        for A in jax.tree.leaves(state._replace(variables={})):
            assert A.size < 16 or A.addressable_data(0).size == A.size // 8


@pytest.mark.parametrize(
    "tokens, cause",
    [
        (TOKENS + 2**32, "ids from 0 to 256"),
        (TOKENS - 300, "ids from 0 to 256"),
        (TOKENS / 1, "integer"),
        (TOKENS.reshape(-1, 2), "one row"),
        (TOKENS[:16], "more than 16"),
    ],
)
def test_tokens_that_jax_would_misread_are_refused(tokens, cause):
    with pytest.raises(UserError, match=cause):
        losses(RECIPE, tokens, mesh_of(2))


@gpt2
@pytest.mark.parametrize("length", [2, 17, 18, 100])
def test_evaluation_predicts_each_token_but_the_first_once(length):
    W, ids = random_variables(), TOKENS[7 : 7 + length]
    windows = [numpy_surprises(W, TINY, ids[i : i + 17]) for i in range(0, length - 1, 16)]
    close(jt.evaluate(TINY, W, TOKENS, 7, 7 + length, mesh_of(2)), np.concatenate(windows).mean())


def test_no_score_depends_on_the_loss(monkeypatch):
    W = random_variables(ONE_LAYER)
    before = jt.evaluate(ONE_LAYER, W, TOKENS, mesh=mesh_of(2))
    monkeypatch.setattr(jt, "loss", lambda cx, X_bt, Y_bt: 1e6)
    assert jt.evaluate(ONE_LAYER, W, TOKENS.tolist(), mesh=mesh_of(2)) == before


def test_evaluation_weighs_every_target_alike(monkeypatch):
    def only_even_targets(config, tokens, starts_b, real=jt.windows):
        X_bt, Y_bt = real(config, tokens, starts_b)
        return X_bt, np.where((Y_bt % 2 == 0) & (starts_b[:, None] != 32), Y_bt, -1)

    monkeypatch.setattr(jt, "windows", only_even_targets)
    monkeypatch.setattr(jt, "rows_to_score", lambda config, mesh: 1)
    W, batch = random_variables(ONE_LAYER), only_even_targets(TINY, TOKENS, np.arange(0, 299, 16))
    each_bt = jax.jit(partial(jt.surprises, VariableContext(ONE_LAYER, W)))(*batch)
    close(jt.evaluate(ONE_LAYER, W, TOKENS, mesh=mesh_of(1)), each_bt[batch[1] >= 0].mean())


# ---- Sampling ------------------------------------------------------------------------------------


@pytest.mark.parametrize("n_ctx, prompt", [(16, 5), (300, 270)])
def test_cached_logits_equal_uncached(n_ctx, prompt):
    config = replace(TINY, n_ctx=n_ctx)
    W, (X_bt, _) = random_variables(config), random_batch(1, n_ctx)
    expected = np.asarray(forward(config, W, X_bt)[0])
    padded = np.where(np.arange(n_ctx) < prompt, X_bt, 0)
    logits, cache = jt.decode_step(W, jt.empty_cache(config, n_ctx), padded, 0, prompt, config)
    for t in range(prompt, n_ctx):
        close(logits[0], expected[t - 1])
        logits, cache = jt.decode_step(W, cache, X_bt[:, t : t + 1], t, 1, config)


@gpt2
@pytest.mark.parametrize("length", [1, 5, 16, 40])
def test_greedy_text_matches_numpy_past_the_context(length, monkeypatch):
    W, text, seen = random_variables(), random_batch(1, length)[0][0].tolist(), []

    def choose(logits_v, *how, real=jt._choose):
        seen.append(logits_v)
        return real(logits_v, *how)

    monkeypatch.setattr(jt, "_choose", choose)
    found = list(jt.generate(TINY, W, text, tokens=30, temperature=0))
    window = text[-16:]
    for token, logits_v in zip(found, seen, strict=True):
        close(logits_v, numpy_gpt2(W, TINY, window)[-1])
        assert token == logits_v.argmax()
        window = window + [token] if len(window) < 16 else window[-7:] + [token]
    assert len(found) == 30


@pytest.mark.parametrize("length, tokens", [(30, 5), (16, 2)])
def test_the_cache_has_room_for_the_prompt_and_all_that_follows(length, tokens, monkeypatch):
    config, seen = replace(ONE_LAYER, n_ctx=64), []
    W, prompt = random_variables(config), TOKENS[:length].tolist()
    monkeypatch.setattr(jt, "_choose", lambda logits_v, *how: seen.append(logits_v) or 0)
    text = prompt + list(jt.generate(config, W, prompt, tokens=tokens))
    close(seen, forward(config, W, np.array([text]))[0, length - 1 : -1], atol=1e-4)


def test_lengths_are_padded_to_a_few_that_fit_the_context():
    lengths = [1, 2, 16, 17, 32, 33, 64, 65, 129, 193, 999]
    found = [jt.padded_length(length, replace(TINY, n_ctx=200)) for length in lengths]
    assert found == [1, 16, 16, 32, 32, 64, 64, 128, 192, 200, 200]


def test_blocks_that_share_their_weights_share_no_cache_and_no_marks(monkeypatch):
    config, real = replace(TINY, n_layer=3), jt.block  # no other test compiles this shape
    monkeypatch.setattr(jt, "block", lambda cx, X_btd: real(replace(cx, path="h.0."), X_btd))
    W, (X_bt, _) = random_variables(config), random_batch(1)
    expected = forward(config, W, X_bt)
    _, cache = jt.decode_step(W, jt.empty_cache(config, 16), X_bt, 0, 15, config)
    close(jt.decode_step(W, cache, X_bt[:, 15:], 15, 1, config)[0], expected[:, 15])
    found = jax.jit(partial(jt.activations, config))(W, X_bt)
    assert {"h.0.residual", "h.0.residual#2", "h.0.residual#3"} <= set(found)


def test_one_context_with_a_cache_serves_several_calls_of_the_model():
    W, (X_bt, _) = random_variables(), random_batch(1)

    @jax.jit
    def in_two_calls(W):
        cx = VariableContext(TINY, W, cache=jt.empty_cache(TINY, 16))
        jt.transformer(cx, X_bt[:, :9])
        return jt.transformer(replace(cx, start=9), X_bt[:, 9:])

    close(in_two_calls(W), forward(TINY, W, X_bt)[:, 9:])


def test_without_a_cache_the_samples_are_the_same_past_the_context_too(monkeypatch, traces):
    config = replace(ONE_LAYER, n_ctx=40)
    draw = partial(jt.generate, config, random_variables(config), [1] * 14, tokens=60)
    cached = list(draw(samples=2))
    monkeypatch.setattr(jt, "try_feeding", lambda *how: how[-1] == "padding")
    traces.clear()
    assert list(draw(samples=2)) == cached
    assert traces == [(1, 16), (2, 16), (2, 32), (2, 40)]  # and not a shape for each length


def test_temperature_and_the_filters_give_the_right_probabilities(monkeypatch):
    logits = np.log([[0.1, 0.4, 0.2, 0.3]])
    monkeypatch.setattr(jt, "try_feeding", lambda *how: True)
    monkeypatch.setattr(jt, "decode_step", lambda W, cache, *rest: (logits, cache))
    draw = partial(jt.generate, replace(TINY, n_vocab=4), {}, [0], tokens=3000)
    for choices, weights in [
        (dict(temperature=1), [1, 4, 2, 3]),
        (dict(temperature=0.5), [1, 16, 4, 9]),
        (dict(temperature=1, top_k=2), [0, 4, 0, 3]),
        (dict(temperature=1, top_k=1), [0, 1, 0, 0]),
        (dict(temperature=1, top_k=99), [1, 4, 2, 3]),
        (dict(temperature=1, top_p=0.75), [0, 4, 2, 3]),
        (dict(temperature=0.5, top_p=0.75), [0, 16, 0, 9]),
        (dict(temperature=0.5, top_p=0.95), [0, 16, 4, 9]),
        (dict(temperature=1, top_k=2, top_p=0.5), [0, 1, 0, 0]),
        (dict(temperature=1, top_p=0), [0, 1, 0, 0]),
        (dict(temperature=1, top_k=2, banned=[1]), [0, 0, 2, 3]),
        (dict(temperature=0), [0, 1, 0, 0]),
        (dict(temperature=0, banned=[1]), [0, 0, 0, 1]),
    ]:
        shares = np.bincount(list(draw(**choices)), minlength=4) / 3000
        np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
        assert ((shares == 0) == np.equal(weights, 0)).all()
    assert list(draw(seed=1)) == list(draw(seed=1)) != list(draw(seed=2))
    whole = list(draw(temperature=1))
    assert list(draw(temperature=1, end=0)) == whole[: whole.index(0)]
    assert next(draw(temperature=0, banned=[1], samples=2)) == [3, 3]


def test_an_empty_prompt_starts_from_end_of_text_and_bad_ids_are_refused():
    draw = partial(jt.generate, TINY, random_variables(), tokens=20, end=256)
    assert list(draw([])) == list(draw([256])) != []
    for prompt in [257], [-1], [1.9]:
        with pytest.raises(UserError, match="ids"):
            list(draw(prompt))
    assert list(draw(np.array([7, 0]))) == list(draw(b"\7\0")) == list(draw(iter([7, 0])))
    with pytest.raises(UserError, match="encode"):
        list(draw("1969"))
    with pytest.raises(UserError, match="one row"):
        list(draw(np.ones((1, 3), int)))


def test_each_of_several_samples_is_that_of_its_own_seed_and_stays_ended():
    draw = partial(jt.generate, TINY, random_variables(), [1, 2, 3], tokens=30)  # past the context
    end = list(draw(seed=6))[4]
    alone = [list(draw(seed=5 + i, end=end)) for i in range(3)]
    assert len(alone[1]) <= 4 and max(map(len, alone)) == 30
    assert list(draw(seed=5, end=end, samples=3)) == list(map(list, zip_longest(*alone)))
    assert list(draw(seed=5, end=end, samples=1)) == [[token] for token in alone[0]]


@gpt2
@pytest.mark.parametrize("rows", [1, 8])
def test_a_step_of_sampling_makes_no_copy_of_the_cache(rows):
    config = replace(ONE_LAYER, n_ctx=2048, n_embd=128)
    cache = jt.empty_cache(config, config.n_ctx)
    cache = {path: jnp.stack([A] * rows) if rows > 1 else A for path, A in cache.items()}
    X_bt = np.ones((rows, 1), np.int32)
    step = jt.decode_step.lower(random_variables(config), cache, X_bt, 0, 1, config).compile()
    assert step.memory_analysis().temp_size_in_bytes < cache["h.0.attn.keys"].nbytes


def test_edits_steer_samples_as_they_would_with_no_cache():
    W, direction_d = random_variables(), np.linspace(-2, 2, TINY.n_embd)
    edits = {
        "h.0.residual": lambda X_btd: X_btd + direction_d,
        "h.1.attn.values": lambda V_bhtk: V_bhtk.at[:, 0].set(0),
    }
    seen = []
    record = {"logits": lambda logits_btv: seen.append(logits_btv[0]) or logits_btv}
    draw = partial(jt.generate, TINY, W, [1, 2, 3], tokens=10)
    text = list(draw(edits=edits | record))
    uncached = jax.jit(lambda X_bt: jt.activations(TINY, W, X_bt, edits)["logits"][0])
    close(np.concatenate(seen), uncached(np.array([[1, 2, 3, *text[:-1]]])))
    assert text != list(draw())
    seven = {"logits": lambda logits_btv: logits_btv.at[..., 7].add(99)}
    assert list(draw(edits=seven)) == [7] * 10
    with pytest.raises(UserError, match="marks no"):
        list(draw(edits={"h.9.residual": abs}))


def test_an_edit_sees_the_prompt_once_and_then_each_new_token():
    seen = []
    edits = {"embedding": lambda X_btd: seen.append(X_btd.shape[:2]) or X_btd}
    draw = partial(jt.generate, TINY, random_variables(), [1, 2, 3], tokens=3, samples=2)
    assert list(draw(edits=edits)) == list(draw()) and seen == [(1, 3), (2, 1), (2, 1)]


def test_a_damaged_model_gives_no_text_and_no_shortcut_is_blamed(capsys):
    W = {path: A * np.nan for path, A in random_variables().items()}
    with pytest.raises(UserError, match="not finite"):
        list(jt.generate(TINY, W, [1], tokens=20))
    assert capsys.readouterr().err == ""


def test_prompts_share_buckets_and_decoding_compiles_once(traces, monkeypatch):
    monkeypatch.setattr(jt, "try_feeding", lambda *how: True)
    config = replace(ONE_LAYER, n_ctx=64)
    W = random_variables(config)
    traces.clear()
    for length in 2, 7, 16, 17, 30:
        list(jt.generate(config, W, [1] * length, tokens=33))
    assert traces == [(1, 16), (1, 1), (1, 32)]


# ---- Testing the fast way against the plain one --------------------------------------------------
# checks/test_shortcuts.py has many more edits.


def test_a_disagreement_is_a_difference_beyond_rounding_or_an_error():
    def plain():
        return np.ones(4), {"zero": np.zeros(3)}

    def of(ones, zero=0.0):
        return jt.disagreement(lambda: (ones * np.ones(4), {"zero": zero + np.zeros(3)}), plain)

    assert of(1.0) == of(1 + 1e-6, 1e-8) == "" != of(1.0, 1e-3)
    assert "by 0.990%" in of(1.01) and "NaN" in of(np.nan) and "TypeError" in of(None)


def test_the_model_keeps_every_shortcut_and_each_is_tried_once_for_a_shape(capsys, monkeypatch):
    config, taken = replace(ONE_LAYER, n_ctx=200), []

    def try_shortcuts(*how, real=jt.try_shortcuts):
        taken.append(real(*how))
        return taken[-1]

    def rows(row_b):
        return random_batch(4, 200 if row_b[0] < 8 else 100)

    monkeypatch.setattr(jt, "try_shortcuts", try_shortcuts)
    *_, (state, _) = jt.train(config, Recipe(steps=4, batch_size=4), rows, mesh_of(2))
    assert [(way.blocked, way.cut) for way in taken] == [(True, True), (False, True)]
    assert jt.try_feeding(config, tpu_utils.to_host(state.variables), [1, 2], 200, "cache")
    assert capsys.readouterr().err == ""


def test_the_cache_is_tried_again_only_for_other_weights(monkeypatch):
    tried, W = [], random_variables()
    monkeypatch.setattr(jt, "disagreement", lambda *how, **more: tried.append(1))
    for seed in range(3):
        next(jt.generate(TINY, W, [1, 2 + seed], seed=seed))
    assert len(tried) == 1
    W["ln_f.weight"] += 1
    next(jt.generate(TINY, W, [1, 2]))
    assert len(tried) == 2


# ---- The whole job -------------------------------------------------------------------------------


@gpt2
def test_the_whole_job_learns_a_text_by_heart(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jt, "Recipe", lambda **chosen: Recipe(**chosen | {"steps": 100}))
    for name in "train", "evaluate":
        monkeypatch.setattr(jt, name, partial(getattr(jt, name), mesh=mesh_of(2)))
    (tmp_path / "text").write_bytes("Ça va.\r\n".encode() * 200)
    jt.train_and_sample(tmp_path / "text")
    output = capsys.readouterr().out
    assert float(output.split("val_loss")[1].split()[0]) < 0.1
    assert "step   100" in output and "Ça va.\n" * 3 in output


def test_the_whole_job_holds_out_the_last_tenth(tmp_path, monkeypatch):
    given = {}

    def train(config, recipe, tokens):
        given["train"] = bytes(tokens)
        yield jt.init_state({}), {}

    monkeypatch.setattr(jt, "train", train)
    monkeypatch.setattr(jt, "evaluate", lambda _, W, ids: given.update(val=bytes(ids)) or 0)
    monkeypatch.setattr(jt, "generate", lambda *args, **how: [])
    (tmp_path / "text").write_text("a" * 90 + "b" * 10)
    jt.train_and_sample(tmp_path / "text")
    assert given == {"train": b"a" * 90, "val": b"b" * 10}
