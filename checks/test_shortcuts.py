"""Whatever is edited, the two files train, score and sample as the plain call does."""

import re
import shutil
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from extras.support import SHAPE, edited, log_of, refusal, run
from processes import PRODUCT, ROOT, finish, start

import tpu_utils
from test_transformer import TOKENS, close, mesh_of

MASK = "visible_ts = distance_ts >= 0"
QUERY = "    Q_bhtk = Q_bhtk / math.sqrt(Q_bhtk.shape[-1])\n"
ATTEND = "cx.attend(attention, Q_bhtk, K_bhtk, V_bhtk)"
IN_MLP = "    D = X_btd.shape[-1]\n"
IN_ATTN = '    A_bhtk = cx.mark("heads"'
IN_LOSS = "    logits_btv = transformer(cx, X_bt)\n"
MEAN = "return surprise_bt.mean(where=Y_bt >= 0)"
VARIANCE = MEAN, f"{MEAN} + 0.1 * logits_btv.var(0).mean()"
SHIFTED = "jnp.pad(X_btd, [(0, 0), (1, 0), (0, 0)])[:, :-1]"
KERNEL = """QKV = (A.swapaxes(1, 2) for A in (Q_bhtk, K_bhsk, V_bhsk)); \
return jax.nn.dot_product_attention(*QKV, is_causal=True).swapaxes(1, 2)
"""
LINEAR = """def linear(cx, Q, K, V):
    distance_ts = cx.start + jnp.arange(Q.shape[2])[:, None] - jnp.arange(K.shape[2])
    W = jnp.where(distance_ts >= 0, jnp.exp(Q) @ jnp.exp(K).swapaxes(2, 3), 0)
    return W / W.sum(-1, keepdims=True) @ V


"""


def in_mlp(line):
    return IN_MLP, f"{IN_MLP}    {line}\n"


def above(anchor, lines):
    return anchor, lines + anchor


def context_field(line):
    return above("    start = 0  # the position", f"    {line}\n")


def config_rule(rule):
    return above("        require(0 <= self.dropout", f"        require({rule}, 'a rule')\n")


def ways_off(capsys):
    return re.findall(r"(?m)^note: .*?(\w+) is off, since", capsys.readouterr().err)


def wild_variables(mine, config):
    rng, shapes = np.random.default_rng(0), mine.variable_shapes(config)
    return {path: 0.2 * rng.standard_normal(shape, "f") for path, shape in shapes.items()}


EDITS = {  # the changes, the shortcuts that they turn off, and what they need of the config
    "linear attention": (
        [above("def _split_heads", LINEAR), (ATTEND, ATTEND.replace("attention", "linear"))],
        [],
    ),
    "a window as an argument": (
        [
            ("K_bhsk: Array, V_bhsk: Array) -> Array:", "K_bhsk, V_bhsk, window=999):"),
            (MASK, "visible_ts = (distance_ts >= 0) & (distance_ts < window)"),
            (ATTEND, ATTEND.replace("attention", "partial(attention, window=8)")),
        ],
        [],
    ),
    "a kernel for multiples of 128": (
        [above(QUERY, f"    if Q_bhtk.shape[2] % 128 == 0: {KERNEL}")],
        ["blocks"],
    ),
    "a kernel always": ([above(QUERY, f"    {KERNEL}")], ["blocks", "cache"]),
    "no mask in the loss alone": (
        [
            context_field("is_causal: bool = True"),
            (MASK, "visible_ts = (distance_ts >= 0) | (not cx.is_causal)"),
            above(IN_LOSS, "    cx = replace(cx, is_causal=False)\n"),
        ],
        ["blocks"],
    ),
    "a state space in every sixth block": (
        [in_mlp('if cx.path == "h.5.mlp.": X_btd = X_btd.cumsum(1) / 9')],
        ["cache"],
        dict(n_layer=6),
    ),
    "rules for the depth and the heads": (
        [config_rule("self.n_layer % 6 == 0 and self.n_embd == 32 * self.n_head")],
        [],
        dict(n_layer=6, n_embd=32, n_head=1),
    ),
    "rotary positions on 16 channels, and groups of 64": (
        [
            above(
                IN_ATTN,
                """    angle_tk = (cx.start + jnp.arange(T))[:, None] * 0.5 ** np.arange(8)
    cos, sin = jnp.cos(angle_tk), jnp.sin(angle_tk)
    Q_bhtk, K_bhtk = (
        jnp.concatenate([A * cos - B * sin, A * sin + B * cos, rest], -1)
        for A, B, rest in (jnp.split(X, [8, 16], -1) for X in (Q_bhtk, K_bhtk))
    )
""",
            ),
            in_mlp("X_btd = jax.nn.softmax(X_btd.reshape(-1, 64)).reshape(X_btd.shape)"),
        ],
        [],
        dict(n_embd=64, n_head=1),
    ),
    "a token shift": ([in_mlp(f"X_btd += {SHIFTED}")], ["cache"]),
    "a mask between documents": (
        [
            context_field("document_bs: Any = None"),
            above(
                "    with jax.default_matmul_precision(cx.precision()):",
                "    cx = replace(cx, document_bs=jnp.cumsum(X_bt == 256, 1))\n",
            ),
            above(
                "    scores_bhts = jnp.where(visible_ts",
                """    own_bt = jax.lax.dynamic_slice_in_dim(cx.document_bs, cx.start, T, 1)
    visible_ts &= own_bt[:, None, :, None] == cx.document_bs[:, None, None, :S]
""",
            ),
        ],
        ["cache"],
    ),
    "two tokens ahead": (
        [
            (
                MEAN,
                f"{MEAN} + cross_entropy(logits_btv[:, :-1], Y_bt[:, 1:])"
                ".mean(where=Y_bt[:, 1:] >= 0)",
            )
        ],
        ["shard_map"],
    ),
    "a roll in time": ([in_mlp("X_btd += jnp.roll(X_btd, 1, axis=1)")], ["cache", "padding"]),
    "a variance over rows": ([VARIANCE], ["shard_map"]),
    "a mean over rows": ([(MEAN, "return surprise_bt.sum(1).mean()")], []),
    "a penalty": ([(MEAN, f"{MEAN} + sum((W**2).mean() for W in cx.variables.values())")], []),
    "a term that has only a gradient": (
        [(MEAN, f"V = logits_btv.var(0).mean(); {MEAN} + V - jax.lax.stop_gradient(V)")],
        ["shard_map"],
    ),
    "the embedding's gradient by frequency": (
        [
            above(
                "    return value, grads\n\n\n@dataclass",
                '    grads["wte.weight"] /= 1 + jnp.bincount(X_bt.ravel(), length=257)[:, None]\n',
            )
        ],
        ["shard_map"],
    ),
    "a table of bigrams": (
        [
            (
                "return unembed(cx, X_btd)",
                'return unembed(cx, X_btd) + cx.get_variable("bigrams", (257, 257))[X_bt]',
            )
        ],
        [],
    ),
}


def assert_as_the_plain_call(mine, config, devices=4):
    W, mesh, tokens = wild_variables(mine, config), mesh_of(devices), TOKENS.copy()
    tokens[::70] = 256
    X_bt, Y_bt = mine.windows(config, tokens, np.array([0, 30, 200, 280]))  # two have padding

    @jax.jit
    def plain(W):
        cx = mine.Context(config, W)
        return mine.gradient(cx, X_bt, Y_bt), mine.surprises(cx, X_bt, Y_bt)

    (value, grads), surprise_bt = plain(W)
    recipe, state = mine.Recipe(batch_size=4, clip=1e9), mine.init_state(W)
    state, metrics = next(mine.train(config, recipe, lambda _: (X_bt, Y_bt), mesh, state))
    close(metrics["loss"], value)
    for path, G in grads.items():  # Adam's mean has taken a tenth of the gradient
        close(10 * state.mean[path], G, atol=2e-5 * float(metrics["grad_norm"]))
    close(mine.evaluate(config, W, tokens[:257], mesh=mesh), surprise_bt[0].mean())

    seen, text = [], tokens[:254].tolist()
    mine._choose = lambda logits_v, *how: seen.append(logits_v) or 7
    assert list(mine.generate(config, W, text, tokens=2)) == [7, 7]
    forward = jax.jit(lambda X_bt: mine.transformer(mine.Context(config, W), X_bt)[0, -1])
    close(seen, [forward(np.array([ids])) for ids in (text, text + [7])], atol=1e-4)


def config_of(mine, **more):
    return mine.Config(**dict(n_ctx=256, n_embd=8, n_head=2, n_layer=1) | more)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_scores_and_samples_as_the_plain_call_does(name, capsys, monkeypatch):
    monkeypatch.setattr(tpu_utils, "has_extras", lambda: False)
    changes, off, *needs = EDITS[name]
    mine = edited(*changes)
    assert_as_the_plain_call(mine, config_of(mine, **dict(*needs)))
    assert ways_off(capsys) == off


def first_step(mine, config, devices=4, rows=None, **more):
    """Gives the shortcuts that the step is handed."""
    mine.train_step = lambda *how: (how[-1], {})
    recipe, state = mine.Recipe(batch_size=8, **more), mine.init_state(wild_variables(mine, config))
    return next(mine.train(config, recipe, rows or TOKENS, mesh_of(devices), state))[0]


def test_a_note_says_what_follows_and_a_refusal_has_a_remedy(capsys):
    mine = edited(*EDITS["two tokens ahead"][0])
    assert not first_step(mine, config_of(mine, n_ctx=16)).cut
    assert re.search(r"by \d.*%.*is right.*accumulate.*one mean", capsys.readouterr().err)
    with pytest.raises(mine.UserError, match="accumulate.*count"):
        first_step(mine, config_of(mine, n_ctx=16), accumulate=2)


def test_with_no_jit_or_with_a_transfer_guard_no_note_is_false(capsys):
    mine = edited()
    config, mesh = config_of(mine, n_ctx=130), mesh_of(2)
    W = wild_variables(mine, config)
    how = mine.init_state(W), (TOKENS[:260].reshape(2, 130).repeat(2, 0),) * 2, config
    for switch in jax.disable_jit, partial(jax.transfer_guard, "disallow"):
        with switch():
            found = mine.try_shortcuts(*how, mine.Recipe(accumulate=2), mesh)
            assert found.blocked and found.cut and mine.try_feeding(config, W, [1], 16, "cache")
        W = jax.tree.map(np.negative, W)  # or the verdict would be remembered
    assert capsys.readouterr().err == ""


def test_an_error_of_the_fast_way_is_named_and_one_of_the_plain_way_keeps_its_traceback(capsys):
    mine = edited((MASK, "visible_ts = np.tril(np.ones((T, T), bool))"))
    assert not first_step(mine, config_of(mine)).blocked
    assert re.search("blocks is off, since its trial raises ValueError", capsys.readouterr().err)
    mine = edited(in_mlp("if type(cx) is VariableContext and X_btd.max() > 0: pass"))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        first_step(mine, config_of(mine), accumulate=2)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        next(mine.generate(config_of(mine), wild_variables(mine, config_of(mine)), [1]))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_look_one_ahead_is_seen_at_gpt2s_start_behind_zeros_and_padding(dtype):
    """The blocks are wrong for one position in 128. No target lies there, and c_proj is 0."""
    zero_at_first = "std = cx.config.init_std / math", "std = (not residual) * 0.02 / math"
    mine = edited((MASK, "visible_ts = distance_ts >= -1"), zero_at_first)
    config = config_of(mine, n_embd=64, n_layer=2, dtype=dtype)
    X_bt = TOKENS[None, :256]
    batch = X_bt, np.where(np.arange(256) < 9, X_bt, -1)
    mine.train_step = lambda *how: (how[-1], {})
    assert not next(mine.train(config, mine.Recipe(batch_size=1), lambda _: batch, mesh_of(1)))[0][
        0
    ]


def test_rows_and_targets_are_told_apart_though_the_first_batch_has_one_target_a_row():
    def rows(row_b):
        X_bt = TOKENS[:128].reshape(8, 16)
        return X_bt, np.where(np.arange(16) == 5, X_bt, -1)

    for change, by_rows in ((MEAN, MEAN), False), (EDITS["a mean over rows"][0][0], True):
        mine = edited(change)
        assert first_step(mine, config_of(mine, n_ctx=16), rows=rows)[-2:] == (True, by_rows)


def test_a_loss_on_pairs_of_rows_is_cut_only_between_pairs():
    pairs = "(surprise_bt[0::2].sum(1) * surprise_bt[1::2].sum(1)).mean()"
    mine = edited((MEAN, f"return {pairs} if len(X_bt) > 1 else surprise_bt.sum()"))
    assert first_step(mine, config_of(mine, n_ctx=16), devices=4).cut
    assert not first_step(mine, config_of(mine, n_ctx=16), devices=8).cut


def test_a_term_that_exists_only_in_training_is_seen_and_random_keys_are_no_difference(capsys):
    mine = edited((MEAN, f"{MEAN} + (0 if cx.key_b is None else logits_btv.var(0).mean())"))
    assert not first_step(mine, config_of(mine, n_ctx=8)).cut
    noise = "jax.vmap(jax.random.normal)(cx.next_keys())[:, None, None]"
    mine = edited(in_mlp(f"if cx.key_b is not None: X_btd += {noise}"))
    assert first_step(mine, config_of(mine, n_ctx=8)).cut


def test_blocks_drop_a_whole_head_as_the_plain_call_does_and_share_no_mask_of_scores():
    def drop_heads(cx, Q, K, V):
        return Q * mine.dropout(cx, jnp.ones((*Q.shape[:2], 1, 1)))

    def first_of_the_mask(cx, Q, K, V):
        return mine.dropout(cx, Q @ K.swapaxes(2, 3)).reshape(1, -1)[:, : Q.size].reshape(Q.shape)

    mine, QKV = edited(), np.ones((3, 1, 8, 256, 1), "f")
    key_b = jax.random.split(jax.random.key(0), 1)
    new_context = partial(mine.VariableContext, mine.Config(dropout=0.5), key_b=key_b)
    plain = drop_heads(new_context(), *QKV)
    close(mine.blocked_attention(new_context(), *QKV, drop_heads), plain)
    masks = mine.blocked_attention(new_context(), *QKV, first_of_the_mask)
    assert 0 < (plain == 0).mean() < 1
    assert (masks[:, :, :128] == masks[:, :, 128:]).mean() == pytest.approx(0.5, abs=0.05)


def test_a_constant_that_a_notebook_changes_takes_effect():
    mine = edited(("0.044715", "CUBIC"), above("def gelu(", "CUBIC = 0.044715\n"))
    config = config_of(mine, n_ctx=16)
    score = partial(mine.evaluate, config, wild_variables(mine, config), TOKENS, mesh=mesh_of(1))
    before, mine.CUBIC = score(), 99.0
    assert score() != before


RESTART = "0) + position_td", "0) + position_td * ((X_bt == {}).cumsum(1) == 0)[..., None]"


@pytest.mark.parametrize(
    "edit, n_ctx, holds",
    [
        ((MASK, "visible_ts = (distance_ts >= 0) | (np.arange(S) < 4)"), 16, False),
        ((MASK, "visible_ts = distance_ts >= -1"), 16, False),
        ((MASK, "visible_ts = np.tri(T, S, cx.start, bool)"), 16, False),  # not for a tracer
        ((MASK, f"{MASK}; visible_ts &= ~np.tri(T, S, -200, bool)"), 300, False),
        (("sqrt(Q_bhtk.shape[-1])", "log(1 + K_bhsk.shape[2])"), 300, False),
        ((RESTART[0], RESTART[1].format(50256)), 16, False),
        ((RESTART[0], RESTART[1].format(ord("\n"))), 16, False),
        ((MASK, "visible_ts = (distance_ts >= 0) & (distance_ts < 4)"), 16, True),
        (('cx.scope(f"h.{i}")', 'cx.scope("h.0")'), 16, True),
        (("0.044715", "0.04"), 1, True),
        (("0.044715", "0.04"), 2, True),
    ],
)
def test_which_edits_can_have_a_cache(edit, n_ctx, holds):
    mine = edited(edit)
    config = config_of(mine, n_vocab=50257, n_ctx=n_ctx, n_layer=2)
    assert mine.try_feeding(config, wild_variables(mine, config), [1], n_ctx, "cache") == holds


def test_a_gate_that_opens_later_turns_the_cache_off_then_with_one_note(capsys):
    mine = edited(in_mlp(f'X_btd += cx.get_variable("gate", (1,)) * {SHIFTED}'))
    config = config_of(mine, n_ctx=16)
    W = wild_variables(mine, config)
    for gate, off in (0, []), (1, ["cache"]), (2, []):
        W["h.0.mlp.gate"][:] = gate
        next(mine.generate(config, W, [1]))
        assert ways_off(capsys) == off


def test_a_function_that_is_replaced_is_tried_even_in_the_middle_of_a_run(capsys):
    mine = edited()
    config, real = config_of(mine), mine.attention
    W = wild_variables(mine, config)
    mine.train_step = lambda *how: (how[0], {"blocked": how[-1].blocked})
    updates = mine.train(config, mine.Recipe(batch_size=1), TOKENS, mesh_of(1), mine.init_state(W))
    next(mine.generate(config, W, [1], tokens=1))
    assert next(updates)[1]["blocked"]
    mine.attention = lambda cx, Q, K, V: real(replace(cx, start=0), Q, K, V)
    next(mine.generate(config, W, [1], tokens=1))
    assert not next(updates)[1]["blocked"] and ways_off(capsys) == ["cache", "blocks"]


def test_a_kernel_for_the_tpu_keeps_shard_map_and_lowers_for_two_chips(capsys):
    """Here the plain attention runs in its place. What a TPU would run is only lowered."""
    kernel = """    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
    if cx.path != "plain" and Q_bhtk.shape[2] == K_bhsk.shape[2] and Q_bhtk.shape[2] % 128 == 0:
        fused = partial(flash_attention, causal=True, sm_scale=Q_bhtk.shape[3] ** -0.5)
        plain = partial(attention, replace(cx, path="plain"))
        return jax.lax.platform_dependent(Q_bhtk, K_bhsk, V_bhsk, tpu=fused, default=plain)
"""
    mine = edited(above(QUERY, kernel))
    config, calls = config_of(mine, n_embd=128, n_head=1), []

    def lowering(compiled):
        def stand_in(*how):
            text = compiled.trace(*how).lower(lowering_platforms=("tpu",)).as_text()
            calls.append((how[4].size, "tpu_custom_call" in text))
            return compiled(*how)

        return stand_in

    mine.train_step, mine._trial_gradients = map(lowering, (mine.train_step, mine._trial_gradients))
    next(mine.train(config, mine.Recipe(batch_size=2), TOKENS, mesh_of(2)))
    assert set(calls) == {(1, True), (2, True)} and ways_off(capsys) == []


def test_a_trial_needs_less_memory_than_the_step_of_gpt2_xl():
    """By the CPU's compiler, for one row on a device, and with none of Adam's state counted."""
    mine = edited()
    shape = dict(n_vocab=50257, n_ctx=1024, n_embd=1600, n_head=25, n_layer=48)
    config = mine.Config(**shape, remat=True)
    W = {p: jax.ShapeDtypeStruct(s, "f") for p, s in mine.variable_shapes(config).items()}
    state, rows = jax.eval_shape(mine.init_state, W), jax.ShapeDtypeStruct((2, 1024), "int32")
    how = state, (rows, rows), config, mine.Recipe(), mesh_of(1), None, mine.Shortcuts()
    memory = mine._trial_gradients.lower(*how).compile().memory_analysis()
    gradient_bytes = 4 * sum(A.size for A in W.values())  # the step holds at least this much more
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < gradient_bytes


def test_pdb_stops_in_the_readers_own_model_and_in_the_trials_and_q_quits():
    edited(above(QUERY, "    if cx.start: import pdb; pdb.set_trace()\n"))  # only the fast way
    shutil.copy(ROOT / "tpu_utils.py", ".")
    script = """import mine
config = mine.Config(n_ctx=256, n_embd=24, n_head=2, n_layer=1)
next(mine.train(config, mine.Recipe(batch_size=2), list(range(200)) * 2))
print("went on")"""
    process = start("-c", [script], JAX_NUM_CPU_DEVICES=2)
    output, errors = finish(process, "p cx.config.n_embd, cx.config.n_ctx\nq\n", status=1)
    assert "(24, 256)" in output and output.count("(Pdb)") == 2 and "note" not in errors
    typed = "b disagreement\nc\np fast.args[-1].cut\nq\n"
    process = start("-m pdb", PRODUCT, "text.txt", SHAPE, JAX_NUM_CPU_DEVICES=2)
    assert "(Pdb) True" in finish(process, typed)[0]


def test_the_command_line_chooses_no_accumulate_that_the_loss_would_refuse(monkeypatch, capsys):
    monkeypatch.setattr("gpt2_extras.run.fitting._micro_rows", lambda *args: 1)
    command, mine = f"text.txt {SHAPE} --batch-size 16 --steps 1 --out run", edited(VARIANCE)
    assert re.search("accumulate.*count", refusal(f"{command} --accumulate 2", mine))
    run(command, mine)
    config = replace(mine.load_model("run")[0], init_std=0.1)
    ids, recipe = np.fromfile("text.txt", "u1")[:18000], mine.Recipe(batch_size=16)
    batch = mine.windows(config, ids, mine.batch_starts(0, 18000, config, recipe))
    close(log_of()[0]["loss"], mine.loss(mine.Context(config, seed=0), *batch))
    assert ways_off(capsys) == ["shard_map"]
