"""A run and its folder: what it shows, and that nothing is lost."""

import errno
import io
import json
import os
import pdb
import shlex
import shutil
import signal
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FIXTURES, PLAYS, SHAPE, TRAIN, contents, edited, log_of, refusal, run, write

import jax_transformer as jt
import tpu_utils
from gpt2_extras import Lesson
from gpt2_extras.run import fitting, material, presets, settings, writer
from gpt2_extras.system import chips
from test_transformer import close, mesh_of, numpy_surprises


def losses(folder="run"):
    return [entry["loss"] for entry in log_of(folder)]


def saves(folder="run"):
    others = "log.jsonl", "command.json"  # these hold times, and a way back to the directory
    return {name: data for name, data in contents(folder).items() if name not in others}


def use_devices(monkeypatch, count):
    some, real = jax.devices()[:count], tpu_utils.make_mesh
    monkeypatch.setattr(tpu_utils, "make_mesh", lambda devices=some: real(devices))


def test_a_run_shows_and_logs_what_it_should():
    output = run(f"{TRAIN} --profile trace")
    for part in "8 x cpu", "h.0.mlp.c_fc.weight", "7,680", "zlib", "tokens/s", "left", "|*":
        assert part in output
    log = log_of()
    assert [entry["step"] for entry in log] == [1, 2, 3, 4, 5, 6]
    assert set(log[0]) == {"step", "loss", "grad_norm", "lr", "tokens_per_second"}
    assert log[-1]["loss"] < log[0]["loss"] and list(Path("trace").rglob("*.xplane.pb"))
    config, W, _ = jt.load_model("run")
    held_out = np.array(list(PLAYS[8600:9000].encode()))
    windows = [numpy_surprises(W, config, held_out[i : i + 17]) for i in range(0, 399, 16)]
    nats = np.concatenate(windows).mean()
    close(log[-1]["val_loss"], nats)
    Path("held.txt").write_text(PLAYS[8600:9000])
    words = run("eval run held.txt").split()
    close([float(words[i]) for i in (1, 3, 7)], [nats, np.exp(nats), nats / np.log(2)])


def fitted(mesh, **given):
    return fitting.fit(settings.make_plan(Lesson(vars(jt)), given), mesh, "float32").recipe


@pytest.mark.parametrize("devices, size", [(1, 16), (3, 18), (7, 21)])
def test_a_presets_batch_is_rounded_to_the_devices(devices, size):
    assert fitted(mesh_of(devices), preset="small").batch_size == size


@pytest.mark.parametrize("chips, parts", [(1, 64), (8, 8), (32, 2), (256, 1)])
def test_fineweb_has_llm_cs_budget_in_parts_that_fit(model, chips, parts):
    chip = type("Chip", (), {"platform": "tpu"})
    mesh = type("Mesh", (), {"size": chips, "devices": [chip]})
    recipe = fitted(mesh, preset="fineweb", tokenizer="m")
    assert (recipe.steps, recipe.batch_size * 1024, recipe.warmup) == (19_560, 524_288, 700)
    assert recipe.accumulate == parts
    assert fitted(mesh, preset="gpt2").accumulate == max(1, 8 // chips)


@pytest.mark.parametrize("n", [1, 12, 97])
def test_fineweb_reads_each_window_once_a_pass(n):
    config = jt.Config(n_ctx=2)
    rows = material.each_window_once(Lesson(vars(jt)), config, np.arange(2 * n + 2), 5)
    X_bt, _ = rows(np.arange(n))
    assert sorted(X_bt.ravel()) == list(range(2 * n))


def test_a_saved_run_keeps_the_order_of_its_batches(model, monkeypatch):
    command = f"{TRAIN} --preset fineweb --tokenizer m --warmup 100"
    assert "each read once" in run(f"{command} --out whole")
    run(f"{command} --steps 2")
    with monkeypatch.context() as earlier:
        earlier.setitem(presets.FITTINGS["fineweb"], "each_once", False)
        run(f"{command} --steps 2 --out old")
        run(command)
    assert losses() == losses("whole") and losses("old") != losses()[:2]
    assert "each read once" not in run(f"{command} --out old")


def test_fine_tuning_starts_from_the_model_and_can_shorten_its_context(model):
    assert "before fine-tuning" in run("text.txt --init m --n-ctx 8 --steps 1 --lr 1e-6 --out run")
    jax.tree.map(close, jt.load_model("run")[1], model | {"wpe.weight": model["wpe.weight"][:8]})
    assert "resuming at step 1 of 1 steps of 8 x 8" in run("text.txt --out run")
    assert "n_layer" in refusal("text.txt --init m --n-layer 3")


def test_a_resume_that_cannot_obey_a_flag_is_refused_and_says_what_to_type(trained, model):
    before = contents()
    for flags, message in [
        ("--steps 4", "for 4 more, give --steps 10"),
        ("--lr 0.1", "another lr would change nothing: give more than --steps 6"),
        ("--dtype bfloat16", "another dtype"),
        ("--profile trace", "another --profile"),
        ("--steps 9 --init m", "did not begin with --init m"),
        ("--steps 9 --init run", "did not begin with --init run"),
        ("--steps 9 --tokenizer m", "did not begin with --tokenizer m"),
        ("--steps 9 --init-std 0.5", "began with --init-std 0.1"),
    ]:
        assert message in refusal(f"{TRAIN} {flags}")
    assert "another mine.py" in refusal(TRAIN, edited(("+ 1e-8)", "+ 1e-3)")))
    assert "nothing is trained" in run(f"{TRAIN} --remat") and contents() == before
    run(f"{TRAIN} --eval-tokens 50")
    assert log_of()[-1]["val_tokens"] == 50


def test_a_fine_tune_resumes_only_from_the_model_that_it_began_with(model):
    shutil.copytree("m", "big")
    run("text.txt --init m --steps 1 --out run")
    assert "another --out" in refusal("text.txt --init big --steps 2 --out run")
    assert "resuming at step 1" in run("text.txt --init ./m/ --steps 2 --out run")


def test_other_tools_are_told_the_context(trained):
    assert json.loads(contents()["config.json"])["n_ctx"] == 16
    assert json.loads(contents()["tokenizer_config.json"])["model_max_length"] == 16


def test_a_slow_log_does_not_hold_up_the_steps(monkeypatch):
    trained, real_train, real_append = threading.Event(), jt.train, writer.Writer._append

    def train(*arguments):
        for step, update in enumerate(real_train(*arguments), 1):
            if step == 6:
                trained.set()
            yield update

    def append(*arguments):
        assert trained.wait(60)
        real_append(*arguments)

    monkeypatch.setattr(jt, "train", train)
    monkeypatch.setattr(writer.Writer, "_append", append)
    run(f"{TRAIN} --save-every 0")
    assert [entry["step"] for entry in log_of()] == [1, 2, 3, 4, 5, 6]


# ---- Nothing lost -------------------------------------------------------------------------------


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.parametrize("name", ["optimizer-{}.safetensors", "merges.txt", "model.safetensors"])
def test_a_cut_before_any_file_of_a_save_resumes_exactly(trained, step, name, monkeypatch):
    real, optimizer = os.replace, f"again/optimizer-{step}.safetensors"

    def replace(old, new):
        in_that_save = os.path.exists(optimizer) or os.path.exists(f"{optimizer}.tmp")
        if in_that_save and Path(new).name == name.format(step):
            raise PowerCut
        real(old, new)

    with monkeypatch.context() as patch, pytest.raises(PowerCut):
        patch.setattr(os, "replace", replace)
        run(f"{TRAIN} --out again")
    run(f"{TRAIN} --out again")
    assert saves("again") == saves() and losses("again") == losses()


def test_a_full_disk_leaves_the_last_save(trained, monkeypatch):
    def fsync(descriptor):
        if Path("run/model.safetensors.tmp").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    before = saves()
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in refusal(f"{TRAIN} --steps 8")
    assert saves() == before


def test_a_file_that_another_program_holds_open_leaves_the_last_save(trained, monkeypatch):
    def replace(old, new, real=os.replace):  # as on Windows
        if Path(new).name == "model.safetensors":
            raise PermissionError(errno.EACCES, "Access is denied")
        real(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        assert "close the program" in refusal(f"{TRAIN} --steps 8")
    assert "resuming at step 6" in run(f"{TRAIN} --steps 8")


def test_a_nan_names_its_step_and_leaves_the_last_save(trained, monkeypatch):
    before, real = contents(), jt.learning_rate
    monkeypatch.setattr(
        jt, "learning_rate", lambda step, r: jnp.where(step == 8, 1e30, real(step, r))
    )
    assert "step 9" in refusal(f"{TRAIN} --steps 21 --log-every 20 --save-every 20")
    assert contents() == before


@pytest.mark.parametrize("step", [3, 6])
def test_a_signal_in_a_validation_saves_at_once_and_the_resume_validates(step, monkeypatch):
    calls, real = [], jt.evaluate

    def evaluate(*arguments):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return real(*arguments)

    command = f"{TRAIN} --eval-every {step} --save-every 0"
    monkeypatch.setattr(jt, "rows_to_score", lambda config, mesh: mesh.size)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(jt, "evaluate", evaluate)
        run(command)
    assert len(calls) == 1 and Path(f"run/optimizer-{step}.safetensors").exists()
    assert "val_loss" in run(command) and "val_loss" in log_of()[-1]


def test_a_refused_command_leaves_no_folder():
    assert "nothing.txt" in refusal("nothing.txt --out new/run")
    assert os.listdir() == ["text.txt"]


def test_more_steps_continue_even_on_one_device(trained, monkeypatch):
    before = contents()
    assert "step 6" in run(TRAIN) and contents() == before
    use_devices(monkeypatch, 1)
    output = run(f"{TRAIN} --steps 8")
    assert "1 x cpu" in output and output.count("tokens/s") == 1  # none for the step that compiled
    assert [entry["step"] for entry in log_of()] == list(range(1, 9))


def test_a_save_resumes_with_or_without_shard_adam_on_any_devices(monkeypatch):
    command = f"{TRAIN} --warmup 100"  # the rate is then the same whatever --steps is
    run(f"{command} --out whole")
    run(f"{command} --steps 2 --shard-adam")
    run(f"{command} --steps 4")
    use_devices(monkeypatch, 2)
    run(f"{command} --shard-adam")
    close(losses(), losses("whole"), rtol=1e-6)
    assert set(contents()) == set(contents("whole"))


def test_resuming_with_another_shape_or_text_is_refused(trained):
    before = contents()
    assert "n_head is 2, not 4" in refusal(f"{TRAIN} --n-head 4")
    Path("text.txt").write_text(PLAYS[5000:8999] + "~")
    assert "the text" in refusal(TRAIN)
    assert contents() == before


def test_a_flag_that_is_left_out_and_a_retuned_preset_change_nothing(monkeypatch):
    command = f"text.txt --preset quick {SHAPE} --warmup 100 --lr 0.5 --log-every 1"
    run(f"{command} --steps 6 --out whole")
    run(f"{command} --steps 3 --out run")
    monkeypatch.setitem(presets.PRESETS, "quick", presets.PRESETS["quick"] | {"beta1": 0.1})
    output = run("text.txt --out run --steps 6")
    assert losses() == losses("whole") and "--lr 0.5" in output
    assert "beta1 was 0.6, and is now 0.8" in run(
        f"text.txt {SHAPE} --preset small --out whole --steps 7"
    )


def test_a_batch_size_that_was_typed_is_never_rounded(trained, monkeypatch):
    use_devices(monkeypatch, 3)
    assert "--batch-size must be" in refusal("text.txt --steps 8 --out run")


def test_out_alone_prints_a_command_that_resumes():
    Path("text.txt").rename("my text.txt")
    run(["my text.txt", *TRAIN.split()[1:]])
    words = shlex.split(refusal("--out run").split("began as: ")[1])
    assert os.path.samefile(shutil.which(words[0]), sys.executable) and words[1] == jt.__file__
    assert "resuming at step 6" in run(words[2:])


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer-6.safetensors", "config.json"])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_damage_is_an_error_and_never_a_fresh_start(trained, name, damage):
    data = Path("run", name).read_bytes()
    Path("run", name).unlink()
    if damage != "delete":
        Path("run", name).write_bytes(
            data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flip" else b"")
        )
    before = contents()
    assert name in refusal(f"{TRAIN} --steps 8")
    assert contents() == before


@pytest.mark.parametrize(
    "line", [b'{"step": 3}', b"\0\xff", b"[1]", b'{"step": "3", "loss": null}']
)
def test_a_damaged_log_or_command_does_not_keep_the_weights_from_resuming(trained, line):
    lines = Path("run/log.jsonl").read_bytes().split(b"\n")
    write("run/log.jsonl", damaged := b"\n".join([*lines[:2], line, *lines[3:]]))
    write("run/command.json", line)
    run(f"{TRAIN} --steps 8")
    assert [entry["step"] for entry in log_of()] == [1, 2, 4, 5, 6, 7, 8]
    assert damaged in contents().values()


def test_a_pad_token_added_to_a_run_is_kept(trained):
    write("run/tokenizer_config.json", '{"pad_token": "_"}')
    run(f"{TRAIN} --steps 8")
    assert json.loads(Path("run/tokenizer_config.json").read_text())["pad_token"] == "_"


def test_somebody_elses_model_is_never_overwritten(model):
    before = contents("m")
    assert "not trained here" in refusal(f"{TRAIN} --out m")
    assert contents("m") == before
    Path("m/model.safetensors").rename("m/pytorch_model.bin")
    assert "another --out" in refusal(f"{TRAIN} --out m")


@pytest.mark.parametrize(
    "name, content",
    [
        ("log.jsonl", '{"q": "one line of my data"}'),
        ("log.jsonl", '{"step": 7, "loss": 1.0, "tokens_per_second": 9}\n'),
        ("log.jsonl.tmp", ""),
        ("command.json", '{"command": "python train.py"}'),
        ("merges.txt", "mine"),
    ],
)
def test_a_file_that_has_one_of_our_names_is_never_touched(name, content):
    write(f"run/{name}", content)
    write("run/.lock", "")
    before = contents()
    assert f"it holds {name}" in refusal(TRAIN) and contents() == before


def test_a_run_shares_a_folder_and_deletes_only_what_it_wrote():
    mine = "optimizer-2.safetensors.bak", "optimizer-best.safetensors", "notes.tmp"
    for name in mine:
        write(f"run/{name}", "mine")
    run(TRAIN)
    write("run/optimizer-5.safetensors", "mine")
    write("run/optimizer-7.safetensors.tmp", "cut short")
    run(f"{TRAIN} --steps 8")
    kept = {*mine, "optimizer-5.safetensors", "optimizer-8.safetensors"}
    assert {name for name in contents() if name.startswith(("opt", "notes"))} == kept


def test_a_folder_that_cannot_be_written_is_named_plainly():
    Path("run/.lock").mkdir(parents=True)
    assert "Path(" not in refusal(TRAIN)


def test_sample_says_which_run_it_took(capsys):
    for age, name in enumerate(["new", "old"]):
        shutil.copytree(FIXTURES / "run_format_4", f"runs/{name}")
        os.utime(f"runs/{name}/model.safetensors", (9 - age, 9 - age))
    assert run("sample --prompt To --tokens 1").startswith("To")
    assert str(Path("runs/new")) in capsys.readouterr().err


# ---- Debugging ----------------------------------------------------------------------------------


def test_pdb_sees_numbers_at_every_step_of_debug(trained, monkeypatch):
    """checks/test_processes.py tries the other ways to stop, in a process of its own."""
    script = (
        "break jt.attn\n" + "continue\np np.asarray(X_btd).std() > 0\n" * 7 + "clear 1\ncontinue\n"
    )
    debugger = pdb.Pdb(stdin=io.StringIO(script), stdout=io.StringIO(), nosigint=True, readrc=False)
    tracer = sys.gettrace()
    debugger.runcall(run, f"{TRAIN} --debug --remat --out debugged")
    sys.settrace(tracer)
    assert debugger.stdout.getvalue().count("True") == 7
    close([e["loss"] for e in log_of("debugged")], [e["loss"] for e in log_of()])


def test_a_run_in_bfloat16_ends_near_the_same_run_in_float32():
    for dtype in "float32", "bfloat16":
        run(f"text.txt {SHAPE} --steps 150 --lr 0.01 --warmup 10 --dtype {dtype} --out {dtype}")
    exact, rounded = (log_of(dtype)[-1]["val_loss"] for dtype in ("float32", "bfloat16"))
    assert exact < 3.2 and 0 < abs(rounded - exact) < 0.02


@pytest.mark.parametrize("peak, is_shown", [(1e6, True), (1e15, False)])
def test_the_share_of_the_peak_is_left_out_for_a_tiny_model(peak, is_shown, monkeypatch):
    monkeypatch.setitem(chips.PEAK_FLOPS, "cpu", peak)
    assert ("% of peak" in run(TRAIN)) == is_shown


def test_a_folder_that_may_not_be_written_gets_a_remedy(trained, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: "run" not in str(path))  # root may do all
    assert "may not write to run: allow that, or copy it" in refusal(f"{TRAIN} --steps 7")


def test_a_run_says_what_its_speed_counts_and_its_optimisers_arrays_can_be_loaded():
    assert "speeds count every token, with a target or without" in run(TRAIN)
    arrays = jt.load_weights("run/optimizer-6.safetensors")
    assert arrays["mean.wte.weight"].shape == (257, 16) and (arrays["square.ln_f.bias"] > 0).all()
