"""What a run says when the lesson has been edited."""

import io
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, SHAPE, TRAIN, edited, log_of, refusal, run

import jax_transformer as jt
from gpt2_extras import Lesson
from gpt2_extras.model import likeness
from gpt2_extras.model.peeking import sees_its_targets
from gpt2_extras.run import presets

RELU = "    return 0.5 * X * (1 + jnp.tanh(", "    return jnp.maximum(X, 0) * (1 + 0 * jnp.tanh("
SMOOTHED = "return surprise_bt.mean(", "return (surprise_bt + logits_btv.var(-1)).mean("
SIX_BLOCKS = '"blocks"] = 2', '"blocks"] = 6'
SLOWER = '"peak learning rate"] = 1e-3', '"peak learning rate"] = 5e-5'


def test_the_lesson_as_released_has_no_edited_default():
    assert presets.edited_defaults(Lesson(vars(jt))) == {}
    assert set(presets.DEFAULTS) == {*vars(jt.Config()), *vars(jt.Recipe())}


def test_an_edited_default_beats_the_default_preset_and_says_so():
    flags = "--n-embd 8 --n-ctx 8 --steps 1 --warmup 0 --eval-tokens 9"
    output = run(f"text.txt {flags} --out run", edited(SIX_BLOCKS, SLOWER))
    assert "with 6 blocks" in output and log_of()[0]["lr"] == pytest.approx(5e-5)
    assert "n_layer is 6, the default that was changed in mine.py" in output


def test_whatever_overrides_an_edited_default_is_named(trained):
    mine = edited(SIX_BLOCKS, SLOWER)
    output = run(f"text.txt --preset quick {SHAPE} --steps 1 --out named", mine)
    assert "lr is 0.009: --preset quick overrides the default of 5e-05 in mine.py" in output
    assert "n_layer is 1: a flag overrides" in output
    output = run("text.txt --init run --steps 1 --out tuned", mine)
    assert "n_layer is 1: --init overrides" in output and "lr is 5e-05, the default" in output
    assert "lr is 0.006: the saved run overrides" in run("text.txt --steps 7 --out run", mine)


def test_another_model_is_warned_in_every_use_of_a_run(capsys):
    run(TRAIN, edited(RELU))
    (copy,) = Path("run").glob("lesson-*.py.txt")
    assert copy.read_text() == Path("mine.py").read_text()
    copy.write_text("raise SystemExit('this must never run')")
    with pytest.warns(match="the mine.py that trained run"):
        jt.load_model("run")
    uses = "eval run text.txt", "sample run --tokens 1", "text.txt --init run --steps 1"
    for command in *uses, f"{TRAIN} --steps 7":
        run(command)
        (line,) = capsys.readouterr().err.splitlines()
        assert re.match(r"warning: jax_transformer.py computes another model.* mine.py", line)
        assert str(copy) in line


def test_a_print_is_no_other_model_and_nor_is_an_older_run_judged(trained, capsys):
    mine = edited(("    D = X_btd.shape[-1]\n", "    D = X_btd.shape[-1]\n    print(cx.path)\n"))
    run("eval run text.txt --dtype bfloat16", mine)
    run(f"{TRAIN} --steps 7", mine)
    shutil.copytree(FIXTURES / "run_format_2", "old")
    run("eval old text.txt", edited(RELU))
    assert capsys.readouterr().err == ""


def test_another_loss_changes_no_score_and_is_warned_only_in_a_resume(trained, capsys):
    mine = edited(SMOOTHED)
    assert run("eval run text.txt", mine) == run("eval run text.txt")
    assert capsys.readouterr().err == ""
    run(f"{TRAIN} --steps 7", mine)
    assert "mine.py trains on another loss than the jax_transformer.py" in capsys.readouterr().err


def test_a_field_that_the_save_lacks_is_named(trained, capsys):
    mine = edited(("    n_vocab: int", "    span: int = 4\n    n_vocab: int"))
    run("sample run --tokens 1", mine)
    assert "trained without span, whose default is 4" in capsys.readouterr().err


def test_init_does_not_make_up_one_of_gpt2s_own_matrices(model):
    config = jt.load_model("m")[0]
    del model["h.1.mlp.c_fc.weight"]
    with pytest.warns(match="will not load"):
        jt.save_model("m", config, model, jt.Tokenizer())
    assert "h.1.mlp.c_fc.weight" in refusal("text.txt --init m")


def test_a_run_keeps_the_source_that_it_started_with_and_needs_no_check_with_it(monkeypatch):
    mine, first = edited(RELU), Path("mine.py").read_text()
    Path("mine.py").write_text("the next edit")
    run(f"{TRAIN} --steps 1", mine)
    assert next(Path("run").glob("lesson-*")).read_text() == first
    monkeypatch.setattr(likeness, "_probe", lambda *args: pytest.fail("the file is the same"))
    assert run("sample run --prompt To --tokens 0", mine) == "To"


def test_a_context_can_grow_only_if_no_variable_depends_on_it(trained):
    assert "wpe.weight is (16, 16), not (32, 16)" in refusal("text.txt --init run --n-ctx 32")
    table = 'cx.get_variable("wpe.weight", (config.n_ctx, config.n_embd), std=config.init_std)'
    mine = edited((table, "jnp.zeros((config.n_ctx, 1))"))
    run(f"{TRAIN} --out short", mine)
    assert "x 32" in run("text.txt --init short --n-ctx 32 --steps 1", mine)


def test_a_copy_that_lacks_a_name_is_told_so(trained):
    mine = edited(("def rows_to_score(", "def renamed("))
    assert "mine.py lacks `rows_to_score`" in refusal("eval run text.txt", mine)


def test_the_extras_names_are_listed():
    assert {"load_model", "Tokenizer", "gelu"} <= set(dir(jt))


def with_field(field):
    return edited(("    n_vocab: int", f"    {field}\n    n_vocab: int"))


def test_a_field_of_ones_own_gets_its_own_value_or_is_told_that_its_name_is_taken():
    for field, flag, value in [
        ("passes: int = 2", "", 2),
        ("passes: int = 2", "--passes 0", 0),
        ("shift: float = 0.0", "--shift=-0.5", -0.5),
    ]:
        mine = with_field(field)
        output = run(f"text.txt {SHAPE} {flag} --steps 1 --out {value}", mine)
        assert getattr(mine.load_model(str(value))[0], field.split(":")[0]) == value
        assert "step 1 is saved" in output
    for name in "init", "lr", "help":
        assert f"field {name} is taken" in refusal(TRAIN, with_field(f"{name}: str = ''"))


def test_the_two_files_alone_train_the_quick_preset(monkeypatch):
    def train(config, recipe, tokens, *more):
        given.append((config, recipe, len(tokens)))
        raise ZeroDivisionError

    given, plays = [], str(Path(jt.__file__).parent / "data/shakespeare.txt")
    monkeypatch.setattr(jt, "train", train)
    for job in lambda: jt.train_and_sample(plays), lambda: run([plays, "--preset", "quick"]):
        with pytest.raises(ZeroDivisionError):
            job()
    assert given[0] == given[1]


@pytest.mark.parametrize(
    "edit",
    [
        (
            "    D = X_btd.shape[-1]\n",
            "    D = X_btd.shape[-1]\n    X_btd += jnp.roll(X_btd, -1, 1)\n",
        ),
        ("distance_ts >= 0  #", "distance_ts >= -1  #"),
        ("return rows_bt[:, :-1], targets_bt[:, 1:]", "return rows_bt[:, :-1], targets_bt[:, :-1]"),
    ],
    ids=["roll", "mask", "unshifted"],
)
def test_a_model_that_sees_its_targets_is_told_first_and_gets_no_verdict(edit, trained):
    mine = edited(edit)
    with redirect_stderr(output := io.StringIO()), redirect_stdout(output):
        mine.main(f"{TRAIN} --out peeks".split())
    assert "can see its targets" in output.getvalue().split("step     1")[0]
    assert "cannot be compared with A: peeks has a model that can see" in run("compare run peeks")
    with pytest.warns(match="can see its targets"):
        mine.load_model("peeks")


def test_a_model_that_needs_its_width_or_has_its_own_task_is_judged_rightly():
    rows = jt.windows(jt.Config(n_ctx=16), np.arange(99), np.zeros(1, int))
    ahead = "distance_ts >= 0  #", "distance_ts >= -1  #"
    wide = (
        "        require(0 <= self.dropout",
        "        require(self.n_embd > 99, '')\n        require(0 <= self.dropout",
    )
    own = (
        "return cross_entropy(transformer(cx, X_bt), Y_bt)",
        "return transformer(cx, X_bt).var(-1)",
    )
    for edits, peeks in ([wide], False), ([wide, ahead], True), ([own, ahead], False):
        mine = edited(*edits)
        config = mine.Config(n_ctx=16, n_embd=132, n_layer=1)
        assert sees_its_targets(Lesson(vars(mine)), config, *rows) == peeks


def test_init_std_is_refused_where_it_would_change_nothing(trained):
    command = "text.txt --init run --init-std 0.5 --steps 1"
    assert "--init-std would change nothing" in refusal(command)
    line = 'return cx.mark("residual", X_btd)'
    assert "new variables" in run(command, edited((line, f'{line} + cx.get_variable("new", ())')))
