"""The edits of docs/editing.md and docs/llama.md run their own model, beside the original."""

import importlib
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from extras.support import SHAPE, log_of, refusal, run
from processes import PRODUCT, ROOT, finish, start

import jax_transformer
import test_transformer
from docs import apply
from gpt2_extras.model.safetensors import pack_tensors
from gpt2_extras.system import stopping
from gpt2_extras.system.files import write_files

DIFFS = apply.diffs(ROOT / "docs/editing.md") | apply.diffs(ROOT / "docs/llama.md")
DIFFS["An untied head"] = """@@
-    token_vd = cx.get_variable("wte.weight", (cx.config.n_vocab, cx.config.n_embd))
+    token_vd = cx.get_variable("lm_head.weight", (cx.config.n_vocab, cx.config.n_embd), std=0.02)
"""
DIFFS["Another state"] = """@@
-    mean: Variables  # Adam's running mean of each gradient,
-    square: Variables  # and of its square
+    momentum: Variables
+    key: Array
@@
-    return TrainState(np.int32(0), deepcopy(variables), zeros, zeros)
+    return TrainState(np.int32(0), deepcopy(variables), zeros, jax.random.key(0))
@@
-        state, metrics = adamw(state, grads, recipe)
+        momentum = jax.tree.map(lambda M, G: 0.9 * M + G, state.momentum, grads)
+        variables = jax.tree.map(lambda W, M: W - recipe.lr * M, state.variables, momentum)
+        metrics = {"sizes": jnp.stack([jnp.linalg.norm(G) for G in grads.values()])}
+        key, noise = jax.random.split(state.key)
+        variables["ln_f.bias"] += 0.01 * jax.random.normal(noise)
+        state = TrainState(state.step + 1, variables, momentum, key)
"""
LLAMA = list(apply.diffs(ROOT / "docs/llama.md"))
TOGETHER = {  # each edit is in one of these copies, which take the flags beside their names
    "--rotary-base 7 --window 5": [*LLAMA, "A sliding window", "An untied head", "Muon"],
    "--dropout 0.1": ["Scanning the blocks", "Logging accuracy", "FSDP", "Another state"],
    "--remat": ["An auxiliary loss", "Optax"],
}
TESTED_ALONE = "LoRA", "A fused kernel", "An average of the weights", "Filling in masked tokens"
REFUSED_FOR = {  # what the original file says of the run
    "A sliding window": "window",
    "RMSNorm": "h.0.ln_1.bias",
    "Rotary positions": "rotary_base",
    "No biases": "bias",
    "SwiGLU": "c_fc",
    "Grouped queries": "group",
    "An untied head": "tie_word",
    "LoRA": "rank",
    "An auxiliary loss": "router",
}


def write_copy(*edits):
    source = PRODUCT.read_text()
    for edit in edits:
        source = apply.applied(source, DIFFS[edit])
    Path("mine.py").write_text(source)


def import_copy(edits, monkeypatch):
    write_copy(*[edits] if isinstance(edits, str) else edits)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    return importlib.import_module("mine")


@pytest.mark.parametrize("edit", DIFFS)
def test_each_edit_applies_alone_and_the_original_says_why_it_refuses_the_model(edit, monkeypatch):
    assert any(edit in edits for edits in TOGETHER.values()) or edit in TESTED_ALONE
    mine = import_copy(edit, monkeypatch)
    config = mine.Config(n_layer=1, n_embd=16, n_head=2, n_ctx=8)
    W = {path: np.ones(shape, "f") for path, shape in mine.variable_shapes(config).items()}
    mine.save_model("m", config, W, mine.Tokenizer())
    if edit in REFUSED_FOR:
        assert REFUSED_FOR[edit] in refusal("sample m")
    else:
        assert jax_transformer.load_model("m")[1].keys() == W.keys()


@pytest.mark.parametrize("flags, edits", TOGETHER.items(), ids=TOGETHER)
def test_an_edited_copy_trains_resumes_samples_and_scores(flags, edits, monkeypatch, capsys):
    mine = import_copy(edits, monkeypatch)
    command = f"text.txt {SHAPE} {flags} --steps 8 --lr 0.03 --log-every 1"
    run(f"{command} --out whole", mine)
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "stop_requests", lambda: nullcontext(lambda step: step == 4))
        with pytest.raises(SystemExit):
            run(f"{command} --out run", mine)
    output = run("text.txt --out run" + " --remat" * ("--remat" in flags), mine)
    assert "resuming at step 4" in output
    if "Logging accuracy" in edits:
        assert f"accuracy {log_of()[-1]['accuracy']:.4f}" in output and log_of()[-1]["accuracy"] > 0
    assert [e["loss"] for e in log_of()] == [e["loss"] for e in log_of("whole")]
    assert log_of()[-1]["loss"] < log_of()[0]["loss"]

    Path("held.txt").write_text(Path("text.txt").read_text()[18000:])
    score = run("eval run held.txt", mine)
    assert score.split()[1] == f"{log_of()[-1]['val_loss']:.4f}"
    config, variables, _ = mine.load_model("run")
    forward = jax.jit(lambda X_bt: mine.transformer(mine.VariableContext(config, variables), X_bt))
    text = np.array([[*b"To", *[0] * 8]])
    for t in range(2, 10):
        text[0, t] = forward(text)[0, t - 1].argmax()
    sample = run("sample run --prompt To --tokens 8 --temperature 0", mine)
    assert sample == bytes(text[0].tolist()).decode(errors="replace")

    notes = capsys.readouterr().err.splitlines()
    assert {note.split(",")[0] for note in notes} == (
        {"note: shard_map is off"} if "An auxiliary loss" in edits else set()
    )
    if "Another state" in edits:  # the model is still GPT-2
        assert run("eval run held.txt") == score
        assert len(log_of()[-1]["sizes"]) == len(variables)
        assert "optimiser" in refusal("text.txt --steps 99 --out run")


def test_a_window_of_4_is_trained_scored_and_sampled_in_a_long_context(monkeypatch):
    """With one block, a prediction can then depend on nothing but the last four tokens."""
    mine = import_copy("A sliding window", monkeypatch)
    command = f"text.txt {SHAPE} --n-ctx 300 --init-std 0.5 --steps 1 --lr 1e-9"
    run(f"{command} --window 4 --out run", mine)
    config, W, _ = mine.load_model("run")

    def logits(ids, t):
        first = max(0, t - 3)
        shifted = W | {"wpe.weight": np.asarray(W["wpe.weight"])[first:]}
        return test_transformer.numpy_gpt2(shifted, config, ids[first : t + 1])[-1]

    def surprises(ids):
        each = [logits(ids, t) for t in range(len(ids) - 1)]
        return [np.log(np.exp(v).sum()) - v[y] for v, y in zip(each, ids[1:], strict=True)]

    W, ids = jax.device_get(W), np.frombuffer(Path("text.txt").read_bytes(), np.uint8)
    starts = mine.batch_starts(0, 18000, config, mine.Recipe(batch_size=8))
    trained = np.mean([surprises(ids[i : i + 301]) for i in starts])
    scored = np.concatenate([surprises(ids[i : i + 301]) for i in range(18000, 19999, 300)]).mean()
    assert [log_of()[0]["loss"], log_of()[0]["val_loss"]] == pytest.approx([trained, scored], 1e-4)
    text = ids[:280].tolist()
    for token in mine.generate(config, W, list(text), tokens=10, temperature=0):
        assert token == logits(np.array(text), len(text) - 1).argmax()
        text.append(token)


def test_scanned_blocks_train_as_the_loop_does_and_each_layer_has_its_own_masks(monkeypatch):
    mine = import_copy("Scanning the blocks", monkeypatch)
    config, key_b = mine.Config(n_layer=3, n_embd=8), jax.random.split(jax.random.key(0), 8)
    W, batch = test_transformer.random_variables(config), test_transformer.random_batch()
    step = jax.jit(lambda W, key_b: mine.gradient(mine.Context(config, W, key_b=key_b), *batch))
    jax.tree.map(test_transformer.close, step(W, key_b), step(W, None))
    assert str(step.trace(W, key_b).jaxpr).count(" tanh ") == 1
    monkeypatch.setattr(mine, "block", mine.dropout)
    cx = mine.Context(mine.Config(n_layer=3, n_embd=8, dropout=0.5), W, key_b=key_b)
    kept = mine.scanned_blocks(cx, np.ones((8, 1000), "f")) > 0
    assert kept.mean() == pytest.approx(1 / 8, rel=0.1)


def test_the_auxiliary_loss_is_the_balance_of_each_router_with_remat_too(monkeypatch):
    mine = import_copy("An auxiliary loss", monkeypatch)
    config, batch = mine.Config(n_embd=8, init_std=1.0), test_transformer.random_batch()
    W = {}
    value = mine.loss(mine.Context(config, W, seed=0), *batch)
    inputs = {}
    monkeypatch.setattr(
        mine, "mlp", lambda cx, X, mlp=mine.mlp: mlp(cx, inputs.setdefault(cx.path, X))
    )
    expected = mine.surprises(mine.Context(config, W), *batch).mean()
    for path, X_btd in inputs.items():
        exp_ne = np.exp(X_btd.reshape(-1, 8) @ W[f"{path}router.weight"])
        used_e = np.bincount(exp_ne.argmax(1), minlength=4) / len(exp_ne)
        expected += 0.04 * used_e @ (exp_ne / exp_ne.sum(1, keepdims=True)).mean(0)
    assert len(inputs) == 2
    test_transformer.close(value, expected)
    monkeypatch.undo()
    again = mine.Context(replace(config, remat=True), W)
    test_transformer.close(jax.jit(partial(mine.loss, again))(*batch), value)


def test_optax_gives_the_same_losses(monkeypatch):
    def losses(lesson):
        config = lesson.Config(n_layer=1, n_embd=16, n_ctx=16)
        recipe = lesson.Recipe(steps=20, batch_size=8, warmup=5, lr=0.03, weight_decay=1.0)
        text = list(Path("text.txt").read_bytes())
        return [float(metrics["loss"]) for _, metrics in lesson.train(config, recipe, text)]

    ours = losses(jax_transformer)
    assert losses(import_copy("Optax", monkeypatch)) == pytest.approx(ours, 1e-4)
    assert ours[-1] < ours[0] - 1


def test_the_fused_kernel_gives_the_same_losses_unless_it_does_not_fit(monkeypatch, capsys):
    def losses(lesson, **more):
        config = lesson.Config(**dict(n_layer=1, n_embd=128, n_head=2, n_ctx=256) | more)
        recipe, mesh = lesson.Recipe(steps=3, batch_size=2, warmup=0), test_transformer.mesh_of(2)
        updates = lesson.train(config, recipe, list(Path("text.txt").read_bytes()), mesh)
        return [float(metrics["loss"]) for _, metrics in updates]

    mine, calls = import_copy("A fused kernel", monkeypatch), []
    mine.fused_attention = lambda *QKV, real=mine.fused_attention: calls.append(1) or real(*QKV)
    assert losses(mine) == pytest.approx(losses(jax_transformer), 1e-5)
    if jax.__version_info__ == (0, 6, 2):
        assert "trial raises NotImplementedError" in capsys.readouterr().err
        return
    assert len(calls) == 3 and capsys.readouterr().err == ""  # two trials, and the step
    cx = mine.VariableContext(mine.Config(), shortcuts=mine.Shortcuts(blocked=True))
    for length, dropout in (200, 0.0), (256, 0.1):
        QKV = np.ones((3, 1, 1, length, 64), "f")
        replace(cx, config=mine.Config(dropout=dropout)).attend(mine.attention, *QKV)
    assert len(calls) == 3
    mine.attention = lambda cx, Q, K, V, real=mine.attention: real(cx, 2 * Q, K, V)
    losses(mine)
    assert len(calls) == 4 and "blocks is off" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_step_with_the_fused_kernel_lowers_for_eight_chips(dtype, monkeypatch):
    mine = import_copy("A fused kernel", monkeypatch)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    config = mine.Config(n_layer=1, n_embd=768, n_head=12, n_ctx=1024, dtype=dtype)
    W = {p: jax.ShapeDtypeStruct(s, "f") for p, s in mine.variable_shapes(config).items()}
    state, rows = jax.eval_shape(mine.init_state, W), jax.ShapeDtypeStruct((64, 1024), "int32")
    how = config, mine.Recipe(), test_transformer.mesh_of(8), None
    shortcuts = mine.Shortcuts(blocked=True, rounded=True, cut=True)
    for step in mine.train_step, mine._trial_gradients:
        traced = step.trace(state, (rows, rows), *how, shortcuts)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        assert text.count("tpu_custom_call") == 3 and "12x1024x1024" not in text


def test_the_average_is_the_mean_of_the_first_weights_and_then_forgets(monkeypatch):
    mine = import_copy("An average of the weights", monkeypatch)
    state, seen, recipe = mine.init_state({"W": np.ones(3, "f")}), [], mine.Recipe(lr=0.1, warmup=1)
    for step in range(1, 22):
        state, _ = mine.adamw(state, {"W": np.float32([1, -1, step])}, recipe)
        seen.append(state.variables["W"])
    test_transformer.close(state.average["W"], 0.95 * np.mean(seen[:20], 0) + 0.05 * seen[20])


def test_a_masked_token_is_scored_from_both_sides_and_never_from_itself(monkeypatch, capsys):
    """Only then do the chances that it gives to all the tokens at one place add up to 1."""
    mine = import_copy("Filling in masked tokens", monkeypatch)
    config = mine.Config(n_vocab=5, n_layer=1, n_embd=8, n_ctx=8)
    cx = mine.Context(config, test_transformer.random_variables(config))
    Y_bt = np.array([[1, 0, token, 3, 2, 1, 0, -1] for token in range(5)])
    found_bt = np.asarray(jax.jit(lambda: mine.surprises(cx, 0 * Y_bt, Y_bt))())
    assert np.exp(-found_bt[:, 2]).sum() == pytest.approx(1, 1e-5)
    assert (np.ptp(found_bt[:, [1, 3]], axis=0) > 1e-3).all() and not found_bt[:, -1].any()
    run(f"text.txt {SHAPE} --steps 1 --out run", mine)
    assert "can see its targets" not in capsys.readouterr().err


def test_lora_starts_as_the_model_was_and_leaves_its_weights_alone(monkeypatch):
    mine = import_copy("LoRA", monkeypatch)
    run(f"text.txt {SHAPE} --steps 20 --out base")
    output = run("text.txt --init base --rank 2 --lr 0.01 --steps 20 --out run", mine)
    assert "which base lacks: h.N.attn.c_attn.lora_down, h.N.attn.c_attn.lora_up" in output
    before = log_of("base")[-1]["val_loss"]
    assert f"before fine-tuning: val_loss {before:.4f}" in output
    assert log_of()[-1]["val_loss"] < before
    base, tuned = jax_transformer.load_model("base")[1], mine.load_model("run")[1]
    assert all((W == tuned[path]).all() for path, W in base.items())
    assert tuned["h.0.mlp.c_fc.lora_up"].shape == (2, 64)
    assert run("sample run --prompt To --tokens 4", mine).startswith("To")


def test_muon_moves_the_blocks_matrices_orthogonally_and_the_rest_as_adamw_does(monkeypatch):
    mine, rng = import_copy("Muon", monkeypatch), np.random.default_rng(0)
    shapes = mine.variable_shapes(mine.Config(n_layer=1))
    grads = {path: rng.standard_normal(shape, "f") for path, shape in shapes.items()}
    state, recipe = mine.init_state(jax.tree.map(np.zeros_like, grads)), mine.Recipe(lr=1, warmup=0)
    muon, adam = (lesson.adamw(state, grads, recipe)[0] for lesson in (mine, jax_transformer))
    for path, W in muon.variables.items():
        if path.endswith(("c_attn.weight", "c_fc.weight", "c_proj.weight")):
            values = np.linalg.svd(W / (0.4 * max(W.shape) ** 0.5), compute_uv=False)
            assert 0.75 < np.median(values) < 1.05 and values.max() < 1.25
            assert np.quantile(values, 0.1) > 0.65 and (W * grads[path]).sum() < 0
        else:
            np.testing.assert_array_equal(W, adam.variables[path])


def test_apply_prints_the_edits_that_are_named_and_explains_a_mistake():
    script = ROOT / "docs/apply.py"
    finish(start(script, "llama.md RMSNorm --out mine.py"))
    assert "may hold your edits" in finish(start(script, "--out mine.py"), status=1)[1]
    finish(start(script, "--out copy.py"))
    assert Path("copy.py").read_text() == PRODUCT.read_text()
    both = finish(start(script, ROOT / "docs/editing.md", "Muon", LESSON="mine"))[0]
    assert "square_bt1" in both and "def orthogonal" in both and "def rotate" not in both
    assert "SwiGLU, Grouped queries" in finish(start(script, "llama.md Swiglu"), status=1)[1]
    assert "0 times" in finish(start(script, "llama.md RMSNorm", LESSON="mine"), status=1)[1]


def test_a_field_saved_in_format_1_is_restored_or_named(monkeypatch):
    mine = import_copy("Rotary positions", monkeypatch)
    config = mine.Config(n_layer=1, n_embd=16, rotary_base=7.0)
    W = {path: np.ones(shape, "f") for path, shape in mine.variable_shapes(config).items()}
    mine.save_model("m", config, W, mine.Tokenizer())
    assert mine.load_model("m")[0] == config
    about = json.loads(Path("m/config.json").read_text())
    del about["added_fields"]
    Path("m/config.json").write_text(json.dumps(about))
    notes = json.dumps({"version": 1, "settings": vars(config) | {"lr": 0.1}})
    write_files(Path("m"), {"model.safetensors": pack_tensors(W, run=notes)})
    assert mine.load_model("m")[0] == config
    assert "rotary_base" in refusal("sample m")


def test_the_tests_for_any_model_pass_with_many_edits_at_once():
    write_copy(*next(iter(TOGETHER.values())))
    command = "-m pytest -p no:cacheprovider", ROOT / "test_transformer.py", "-m", ["not gpt2"]
    output, _ = finish(start(*command, LESSON="mine"))
    assert " passed" in output
