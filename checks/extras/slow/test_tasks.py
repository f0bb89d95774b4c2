"""Whole runs on examples, and whether their scores can be believed."""

import json
import re

import numpy as np
import pytest
from support import FLAGS, SHAPE, contents, edited, log_of, refusal, run, write

import jax_transformer as jt
from test_transformer import TINY, close, numpy_surprises, random_variables

SUMS = "a,b,sum\n" + "".join(f"{a},{b},{a + b}\n" for a in range(10) for b in range(10))
ADD = f"sums.csv --template {{a}}+{{b}}={{sum}} {SHAPE} --log-every 1"


def test_the_share_of_right_answers_is_that_of_greedy_samples(capsys):
    write("sums.csv", SUMS)
    write("some.csv", "\n".join(SUMS.splitlines()[::4]))
    output = run(f"{ADD} --val some.csv --steps 60 --lr 0.02 --warmup 20 --log-every 0 --out run")
    config, variables, _ = jt.load_model("run")
    right = [
        bytes(
            jt.generate(config, variables, f"{a}+{b}=".encode(), tokens=3, temperature=0, end=256)
        )
        == total.encode()
        for a, b, total in (line.split(",") for line in SUMS.splitlines()[4::4])
    ]
    assert 0 < np.mean(right) < 1 and log_of()[-1]["val_right"] == np.mean(right)
    share = f"{np.mean(right):.2%} of answers wholly right"
    assert share in output and share in run("eval run some.csv --template {a}+{b}={sum}")
    assert "steps of 8 x 6" in output and "100% of the validation examples" in output
    assert "plain text" not in capsys.readouterr().err


def test_a_resume_is_exact_and_keeps_the_template(monkeypatch):
    write("sums.csv", SUMS)
    run(f"{ADD} --steps 30 --out whole")
    train = jt.train

    def cut_short(*arguments, **more):
        for step, update in enumerate(train(*arguments, **more), 1):
            yield update
            if step == 15:  # in the second pass
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(jt, "train", cut_short)
        run(f"{ADD} --steps 30 --save-every 5 --out run")
    assert "not the run" in refusal("sums.csv --template {a}+{b}{sum} --out run")
    assert "resuming at step 15" in run("sums.csv --out run")
    assert contents()["model.safetensors"] == contents("whole")["model.safetensors"]


def test_fine_tuning_on_examples_takes_three_passes(model):
    write("sums.csv", SUMS)
    assert "33 steps of 8 x 6" in run("sums.csv --template {a}+{b}={sum} --init m --out run")


def test_the_context_fits_the_examples_and_what_is_left_out_is_said_beside_the_score():
    rows = [f"ham\thi {i}" for i in range(60)] + [f"spam\t{'win ' * 20}{i}" for i in range(40)]
    write("sms", "\n".join([*rows, "spam\t" + "x" * 2000]))
    write("val", "\n".join([*rows[:7], *rows[-3:]]))
    flags = f"sms --template {{1}}={{0}} {SHAPE.replace('--n-ctx 16', '')} --steps 2"
    output = run(f"{flags} --val val --out run")
    assert "100 to train on" in output and jt.load_model("run")[0].n_ctx == 128
    beside = "0 of 10 examples; always giving the commonest answer gets 70.00%; 1 were too long"
    assert re.search(f"val_loss.*{beside}.*--n-ctx", output)
    assert "resuming at step 2" in run("sms --out run --steps 3")
    assert re.search("val_loss.*41 were too long", run(f"{flags} --n-ctx 16"))


def test_an_answer_that_is_right_but_goes_on_is_counted_apart(model):
    model["wte.weight"][128:] = 0  # so that none of those is the likeliest
    jt.save_model("m", TINY, model, jt.Tokenizer())
    first = next(jt.generate(TINY, model, b"a", temperature=0))
    answers = first, first, first ^ 1, first ^ 2
    write("x.json", json.dumps([{"q": "a", "a": chr(a)} for a in answers]))
    output = run("eval m x.json --template {q}{a}")
    assert "0.00% of answers wholly" in output and "50.00% are right apart from" in output


def test_examples_of_many_widths_are_each_scored_once_and_in_order():
    config = jt.Config(n_ctx=200, n_embd=16, n_layer=1)
    jt.save_model("m", config, W := random_variables(config), jt.Tokenizer())
    lines = ["ab" * n for n in [1] * 300 + [70, 2, 20]]
    write("x.txt", "\n".join(lines))
    each = {line: numpy_surprises(W, config, [256, *line.encode(), 256]) for line in set(lines)}
    expected = np.concatenate([each[line] for line in lines])
    table = run("eval m x.txt --template {line} --per-token").splitlines()[1:]
    close([float(row.split("\t")[-1]) for row in table], expected)
    close(float(run("eval m x.txt --template {line}").split()[1]), expected.mean())


def test_a_file_of_prompts_is_answered_by_the_runs_template(capsys):
    write("x.tsv", "".join(f"{'no' if i % 2 else 'yes'}\tis {i}\n" for i in range(50)))
    template = r"{1}\nA: {0}."
    run(["x.tsv", "--template", template, *f"{FLAGS} --steps 60 --lr 0.03 --log-every 0".split()])
    write("new.tsv", "is 4\n" + "long " * 9 + "\nis, 7\n")
    found = list(map(json.loads, run("sample run --prompts new.tsv --temperature 0").splitlines()))
    assert "new.tsv line 2 is too long" in capsys.readouterr().err
    assert [line["prompt"] for line in found[::2]] == ["is 4\nA:", "is, 7\nA:"]
    assert found[0]["answer"] in ("yes", "no") and found[1]["answer"] is None
    alone = run(["sample", "run", "--prompt", "is 4\nA:", "--temperature", "0"])
    assert alone == f"is 4\nA: {found[0]['answer']}."
    assert f'trained with the template "{template}"' in capsys.readouterr().err
    assert run("eval run x.tsv") == run(["eval", "run", "x.tsv", "--template", template])
    assert "bits per byte" in run(["eval", "run", "x.tsv", "--template", ""])


def test_prompts_for_any_model_are_lines_or_need_a_template(model):
    write("x.txt", "a\nb\n")
    found = run("sample m --prompts x.txt --samples 2 --tokens 3 --seed 5").splitlines()
    for seed, (line, prompt) in enumerate(zip(found, "aabb", strict=True), 5):
        ids = jt.generate(TINY, model, prompt.encode(), tokens=3, seed=seed, end=256)
        assert json.loads(line) == {"prompt": prompt, "answer": jt.Tokenizer().decode(ids)}
    write("x.jsonl", '{"q": "a"}')
    assert "--template" in refusal("sample m --prompts x.jsonl")
    assert '"prompt": "a="' in run("sample m --prompts x.jsonl --template {q}={a} --tokens 3")
    assert "{answer}" in refusal("sample m --prompts x.jsonl --template {c}:{q}=")
    assert "no file" in refusal("sample m --prompts gone")


MEAN = "return surprise_bt.mean(where=Y_bt >= 0)"


@pytest.mark.parametrize(
    "edit, is_narrowed",
    [
        ((MEAN, MEAN), True),
        ((MEAN, f"{MEAN} + 1e-3 * (logits_btv**2).mean(-1).mean(where=Y_bt >= 0)"), True),
        ((MEAN, f"{MEAN} + 1e-6 * (logits_btv**2).mean()"), False),
        ((MEAN, "return surprise_bt.mean()"), False),
        (
            ("    logits_btv = jnp.inner(X_btd,", "    logits_btv = jnp.inner(X_btd.cumsum(1),"),
            False,
        ),
    ],
)
def test_logits_are_computed_only_for_answers_unless_an_edit_needs_more(
    edit, is_narrowed, monkeypatch, capsys
):
    rows = [f"{'ab' * (i % 5 + 3)}{i},{'yn'[i % 2] * (i % 3 + 1)}" for i in range(120)]
    write("x.csv", "\n".join(["q,a", *rows, "q,a rare long one"]))
    mine = edited(
        edit, ("    is_target_btv =", "    print('targets', Y_bt.shape[1])\n    is_target_btv =")
    )
    command = f"x.csv --template {{q}}={{a}} {FLAGS} --n-ctx 20 --steps 15 --lr 0.1"
    output = run(command, mine)
    assert ("targets 4\n" in output) == ("only around the answers" in output) == is_narrowed
    assert ("no target too, since" in capsys.readouterr().err) != is_narrowed
    monkeypatch.setattr("gpt2_extras.run.start.answer_room", lambda *args: 0)
    run(f"{command} --out whole", mine)
    for name in "loss", "val_loss", "val_right":
        close(*([entry.get(name, 0) for entry in log_of(folder)] for folder in ("run", "whole")))


def test_the_narrowed_loss_is_an_argument_and_keeps_shard_map_and_accumulation(monkeypatch):
    write("x.csv", "q,a\n" + "".join(f"question {i},{'y' * (i % 3)}es\n" for i in range(40)))
    taken, own = [], jt.loss

    def try_shortcuts(*how, real=jt.try_shortcuts):
        taken.append((jt.loss is own, len(how[1]), real(*how).cut))
        return real(*how)

    monkeypatch.setattr(jt, "try_shortcuts", try_shortcuts)
    for i, flags in enumerate(["", "--accumulate 2 --batch-size 16"]):
        run(f"x.csv --template {{q}}={{a}} {FLAGS} --n-ctx 32 --steps 1 {flags} --out {i}")
    assert taken == [(True, 3, True)] * 2


def test_a_loss_that_a_script_puts_in_is_tried_too(monkeypatch):
    write("x.csv", "q,a\n" + "".join(f"question {i},y\n" for i in range(20)))
    monkeypatch.setattr(jt, "loss", lambda cx, X_bt, Y_bt: jt.surprises(cx, X_bt, Y_bt).mean())
    assert "around the answers" not in run(f"x.csv --template {{q}}={{a}} {FLAGS} --steps 1")
