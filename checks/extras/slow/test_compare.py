"""`compare`, on copies of real runs whose seeds and logged losses are set here."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import pytest
from support import FIXTURES, FLAGS, PLAYS, TRAIN, contents, refusal, run, with_merges, write
from test_edited import RELU, edited

import jax_transformer as jt
from gpt2_extras.model.safetensors import pack_tensors, read_notes, read_tensors
from gpt2_extras.system import hosts, stopping
from gpt2_extras.system.files import write_files
from test_transformer import random_variables


def variant(name, val_loss, **settings):
    shutil.copytree("run", name)
    weights = Path(name, "model.safetensors")
    notes = read_notes(weights)
    header = json.loads(notes["run"])
    header["settings"] |= settings
    pieces = pack_tensors(read_tensors(weights), **notes | {"run": json.dumps(header)})
    write_files(Path(name), {weights.name: pieces})
    log = [{"step": s, "loss": val_loss + 6 - s, "tokens_per_second": 1000} for s in range(1, 7)]
    log[2] |= {"val_loss": 9.0, "val_tokens": 400}  # only the last counts
    log[-1] |= {"val_loss": val_loss, "val_tokens": 400}
    write(f"{name}/log.jsonl", "\n".join(map(json.dumps, log)))


def test_seeds_are_grouped_and_a_gap_is_set_beside_their_spread(trained, capsys):
    for lr, losses in {0.1: [2.0, 2.1, 2.2], 0.2: [2.1, 2.3], 0.3: [1.0]}.items():
        for seed, loss in enumerate(losses):
            variant(f"runs/{lr}-{seed}", loss, lr=lr, seed=seed)
    shutil.copytree("runs/0.3-0", "runs/copy")
    before = contents("runs/copy")
    lines = run("compare runs").splitlines()
    weights = f"{sum(map(np.size, jt.load_model('run')[1].values())):,}"
    assert lines[1].split()[:6] == ["A", "3", "2.1000", "0.1000", weights, "1,000"]
    assert lines[2].split()[:4] == ["B", "2", "2.2000", "0.1414"]
    assert lines[3].split()[:4] == ["C", "1", "1.0000", "-"]
    assert [line.split(": ")[1] for line in lines[1:4]] == ["lr 0.1", "lr 0.2", "lr 0.3"]
    assert lines[4].startswith("B is 0.1000 higher than A, which is within the seeds' spread")
    assert lines[5] == "C is 1.1000 lower than A, which is beyond the seeds' spread"
    assert re.fullmatch(r"  7\.20 \|[AB*]+", lines[7]) and re.fullmatch(
        r"  1\.00 \| +C+", lines[-2]
    )
    assert "leaving out runs/copy" in capsys.readouterr().err and contents("runs/copy") == before
    assert "B has the same loss as A" in run("compare runs/0.1-1 runs/0.2-0")
    assert "one seed each" in run("compare runs/0.1-0 runs/0.3-0")


@pytest.mark.parametrize("gap, verdict", [(0.27, "within"), (0.29, "beyond")])
def test_the_threshold_is_the_two_spreads_together(trained, gap, verdict):
    for seed, loss in enumerate([2.0, 2.2]):  # a spread of 0.1414
        variant(f"runs/a{seed}", loss, lr=0.1, seed=seed)
        variant(f"runs/b{seed}", loss + gap, lr=0.2, seed=seed)
    assert f"{gap:.4f} higher than A, which is {verdict}" in run("compare runs")


def test_an_edit_is_named_and_other_texts_and_tokenizers_are_not_compared(trained):
    run(f"{TRAIN} --out relu", edited(RELU))
    write("other.txt", PLAYS[9000:13000])
    run(f"{TRAIN} --val other.txt --out other")
    tokenizer = with_merges(("e", "e"))
    config = jt.Config(n_vocab=258, n_layer=1)
    jt.save_model("bpe", config, random_variables(config), tokenizer)
    run(f"{TRAIN} --tokenizer bpe --out merged")
    output = run("compare run relu other merged")
    assert re.search(r"relu: .*source lesson-\w+.py.txt \(differs from A's in gelu\)", output)
    assert "C cannot be compared with A: their validation texts differ" in output
    assert "D cannot be compared with A: their tokenizers differ" in output


def test_old_runs_are_read_and_a_folders_text_stays_text(trained):
    variant("odd", 2.0, dtype="a\nB\x1b[2J")
    output = run(f"compare {FIXTURES}/run_format_1 {FIXTURES}/run_format_2 odd")
    assert "5.4277" in output and r"dtype a\nB\x1b[2J" in output and "source not kept" in output


def test_what_is_no_run_is_named(model, capsys):
    assert "no run 'gone'" in refusal("compare gone")
    assert "takes the folders of runs" in refusal("compare m")
    assert "leaving out m" in capsys.readouterr().err


def test_a_resume_with_another_rate_is_a_row_of_its_own():
    run(f"{TRAIN} --lr 0.001 --out whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(stopping, "stop_requests", lambda: nullcontext(lambda step: step == 4))
        run(f"{TRAIN} --lr 0.01")
    run(f"{TRAIN} --lr 0.001")
    assert "run: resumed (lr was 0.01 up to step 4)" in run("compare whole run")
    variant("older", 5.0)  # as from a format that did not note such changes
    assert len(re.findall(r"(?m)^[AB] +1 ", run("compare older run"))) == 2


def test_another_measure_gets_no_verdict_and_another_docstring_does(trained):
    run(f"{TRAIN} --out halved", edited(("return cross_entropy(t", "return 0.5 * cross_entropy(t")))
    run(f"{TRAIN} --out reworded", edited(("What we judge a model by", "Our measure")))
    output = run("compare run halved reworded")
    assert "B cannot be compared with A: their functions `surprises` differ" in output
    assert "C has the same loss as A" in output
    with pytest.warns(match="has another `surprises`"):
        jt.load_model("halved")


def test_a_model_that_an_edited_file_has_saved_warns_in_another():
    mine = edited(RELU)
    config = mine.Config(n_layer=1, n_embd=8)
    mine.save_model("saved", config, random_variables(config), mine.Tokenizer())
    with pytest.warns(match="computes another model .* will differ$"):
        jt.load_model("saved")


def test_an_unfinished_or_leaking_run_gets_no_verdict(trained):
    for seed in range(2):
        variant(f"runs/a{seed}", 2.0 + seed / 100, seed=seed)
        variant(f"runs/b{seed}", 3.0 + seed / 100, seed=seed, steps=99)
    assert "B cannot be compared with A: runs/b0 is unfinished" in run("compare runs")
    write("twice.txt", PLAYS[:2000] * 2)
    for lr in 0.01, 0.02:
        run(f"twice.txt {FLAGS} --lr {lr} --out leaks/{lr}")
    assert "may have trained on its validation text" in run("compare leaks")


def test_spellings_damage_and_examples(trained, capsys):
    write("lines.txt", "a\nb\nc\n" + "long" * 9)
    for seed, init in enumerate(["run", "./run/"]):
        run(
            f"lines.txt --template {{line}} --init {init} --steps 1 --seed {seed} --out runs/{seed}"
        )
    write("runs/cut/model.safetensors", "cut")
    assert re.search(
        r"A +2 .* 0.00% right of 1 \(1 were too long\)  runs/0, runs/1\n", run("compare runs")
    )
    assert "leaving out runs/cut" in capsys.readouterr().err


def test_compare_leaves_a_tpu_alone(trained, monkeypatch):
    monkeypatch.setattr(hosts, "_has_tpu", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: pytest.fail("that starts the backend"))
    assert "val_loss" in run("compare run")
