"""The product as a whole process: installed, debugged, interrupted and killed."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from processes import PLAYS, PRODUCT, ROOT, TINY, finish, log_of, losses, start, wait_for_step


def test_importing_starts_and_changes_nothing():
    script = f"""
import os, sys, jax
from jax._src import xla_bridge
sys.path.insert(0, {str(ROOT)!r})
before = dict(jax.config.values), dict(os.environ)
del sys.argv
from jax_transformer import *
from tpu_utils import *
print(before == (dict(jax.config.values), dict(os.environ)), xla_bridge.backends_are_initialized())
"""
    assert finish(start("-c", [script])) == ("True False\n", "")


def test_a_git_url_builds_a_wheel_that_runs_from_any_folder_with_its_text():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "checks"))
    for command in "init -q", "add .", "-c user.name=t -c user.email=t commit -qm all":
        subprocess.run(["git", *command.split()], cwd="source", check=True)
    finish(start("-W ignore -m pip wheel --no-deps", [f"git+{Path('source').resolve().as_uri()}"]))
    finish(start("-W ignore -m pip install --no-deps --target site", *Path().glob("*.whl")))
    names = {path.name for path in Path("site").iterdir() if "-info" not in path.name}
    packages = {"gpt2_extras", "jax_transformer_data"}
    assert names - {"__pycache__"} == {"jax_transformer.py", "tpu_utils.py", *packages}
    output, errors = finish(
        start("-m jax_transformer --preset quick --steps 500", PYTHONPATH="site")
    )
    (folder,) = Path("runs").iterdir()
    assert log_of(folder)[-1]["val_loss"] < float(
        re.findall(r"([\d.]+) by the compressor", output)[0]
    )
    assert errors == ""


def test_the_two_files_run_alone_and_say_what_needs_the_extras():
    program = with_line_above("logits_btv = transformer", "breakpoint()")
    typed = "print('SEEN', np.asarray(X_bt).shape)\n" + "c\n" * 5  # three are in a trial
    output, _ = finish(start(program, "text.txt", JAX_NUM_CPU_DEVICES=3), typed)
    assert printed(output) == ["(18, 48)"] and "step  1100" in output
    assert output.count("(Pdb)") == 6 and "jax.debug.print" in output.split("(Pdb)")[0]
    assert float(output.split("val_loss")[1].split()[0]) < 3
    for arguments in f"{program} text.txt --steps 5", f"{program} sample gpt2":
        (line,) = finish(start(arguments), status=1)[1].splitlines()
        assert "copy the folder gpt2_extras" in line
    assert "txet.txt: name one text file" in finish(start(program, "txet.txt"), status=1)[1]
    script = """import edited; from edited import *
print(Config().n_vocab, hasattr(edited, "Tokenizer")); edited.Tokenizer"""
    output, errors = finish(start("-c", [script]), status=1)
    assert output == "257 False\n" and "'Tokenizer', which needs the folder gpt2_extras" in errors


@pytest.mark.parametrize("devices", [3, 32])
def test_the_default_runs_on_any_number_of_devices(devices):
    how = dict(JAX_NUM_CPU_DEVICES=devices, JAX_DISABLE_MOST_OPTIMIZATIONS=1)
    output, _ = finish(start(PRODUCT, "text.txt --steps 5 --out run", **how))
    assert f"{devices} x cpu" in output and log_of("run")[-1]["val_loss"] < np.log(257)


def test_chinese_and_emoji_train_and_sample_on_an_ascii_terminal():
    Path("text.txt").write_text("你好🙂世界\n" * 300, "utf-8")
    finish(start(PRODUCT, TINY, "--steps 150 --out run", PYTHONIOENCODING="ascii"))
    sample = PRODUCT, "sample run --prompt 你好 --tokens 10 --temperature 0"
    assert finish(start(*sample, PYTHONIOENCODING="utf-8")) == ("你好🙂世界", "")
    assert finish(start(*sample, PYTHONIOENCODING="ascii")) == ("?????", "")


@pytest.mark.parametrize("megabytes, newline", [(10, "\n"), (100, " ")])
def test_text_takes_under_four_bytes_of_memory_a_byte(megabytes, newline):
    Path("big.txt").write_text(PLAYS[: 10**6].replace("\n", newline) * megabytes)
    script = """
import re, jax_transformer as jt
peak = lambda: 1024 * int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
before = peak()
corpus = jt.Corpus(["big.txt"], jt.Tokenizer())
corpus.fingerprint()
print(len(corpus), peak() - before)
"""
    tokens, used = map(int, finish(start("-c", [script], PYTHONPATH=ROOT))[0].split())
    print(f"{used / tokens:.2f} bytes a byte")
    assert tokens == megabytes * 10**6 and used < 4 * tokens


def test_a_copy_of_the_released_lesson_runs_beside_these_extras():
    shutil.copy(*ROOT.glob("checks/fixtures/run_format_6_set/lesson-*"), old := "mine.py")
    shutil.copy(ROOT / "tpu_utils.py", ".")
    task = "--template {line}"
    Path("text.txt").write_text("\n".join(PLAYS[5000:7000].split()))
    assert finish(start(with_extras(old), TINY, task, "--steps 2 --out run"))[1] == ""
    assert "resuming at step 2" in finish(start(old, TINY, "--steps 3 --debug --out run"))[0]
    for command in "sample run --prompt To --tokens 5", f"eval run text.txt {task}":
        assert finish(start(old, command)) == finish(start(PRODUCT, command))  # and no warning


def test_after_run_in_a_notebook_an_error_is_still_itself():
    cells = f"%run {PRODUCT} {TINY} --steps 1", "1 / 0"
    script = f"import IPython; list(map(IPython.InteractiveShell.instance().run_cell, {cells}))"
    output = "".join(finish(start("-c", [script], IPYTHONDIR="ipython")))
    assert "is saved" in output and "ZeroDivisionError" in output and "KeyError" not in output


# ---- pdb ----------------------------------------------------------------------------------------


def with_line_above(anchor, line):
    """A copy of the two files with `line` above the one that starts with `anchor`."""
    source, count = re.subn(
        rf"(?m)^( +)(?={re.escape(anchor)})", rf"\1{line}\n\1", PRODUCT.read_text()
    )
    assert count == 1
    shutil.copy(ROOT / "tpu_utils.py", ".")
    Path("edited.py").write_text(source)
    return "edited.py"


def with_extras(program):
    shutil.copytree(ROOT / "gpt2_extras", "gpt2_extras", dirs_exist_ok=True)
    return program


def printed(output):
    return re.findall(r"SEEN (.*)", output)


def test_with_no_flag_the_first_stop_has_numbers_and_the_second_has_tracers():
    typed = "p X_bt + Y_bt\nprint('SEEN', np.array_equal(X_bt[:, 1:], Y_bt[:, :-1]))\nc\n"
    program = with_line_above("logits_btv = transformer", "import pdb; pdb.set_trace()")
    process = start(with_extras(program), TINY, "--steps 1 --remat")
    output, _ = finish(process, typed + "p X_bt\n" + "c\n" * 5)
    assert re.search(r"Array\(\[\[ *\d+,", output) and printed(output) == ["True"]
    assert re.search(r"(?s)add --debug.*Trace.*\[\d,16\]", output.split("SEEN")[1])


@pytest.mark.parametrize("typed", ["q\ny\n", "c\nq\ny\n"])
def test_quitting_pdb_leaves_no_traceback_and_no_folder(typed):
    program = with_extras(with_line_above("logits_btv = transformer", "breakpoint()"))
    output, errors = start(program, TINY).communicate(typed)
    assert "(Pdb)" in output and errors == "" and not Path("runs").exists()


SHOW = "print('SEEN', np.asarray(surprise_bt).mean())"


@pytest.mark.parametrize(
    "devices, stop, typed",
    [
        (1, "breakpoint()", f"{SHOW}\nc\n"),
        (4, "import pdb; pdb.set_trace()", f"{SHOW}\nc\n"),
        (4, "exec(sys.stdin.readline())", f"{SHOW}\n"),  # as any other prompt does
    ],
)
def test_debug_stops_on_the_current_weights_at_every_step(devices, stop, typed):
    program = with_extras(with_line_above("return surprise_bt", stop))
    flags = "--steps 3 --log-every 1 --debug --remat --out run"
    output, _ = finish(start(program, TINY, flags, JAX_NUM_CPU_DEVICES=devices), typed * 4)
    logged = [loss for _, loss in losses("run")]
    np.testing.assert_allclose(np.float32(printed(output)), logged[:1] + logged, rtol=1e-5)


def test_debug_shows_the_update_and_attention_in_every_command():
    typed = "print('SEEN', np.asarray(update).shape == W.shape)\nc\n" * 32
    program = with_extras(with_line_above("variables[path] = W + update", "breakpoint()"))
    output, _ = finish(start(program, TINY, "--steps 2 --debug --out run"), typed)
    assert printed(output) == ["True"] * 32
    program = with_line_above("return dropout(cx, prob", "import pdb; pdb.set_trace()")
    typed = "P = np.asarray(probabilities_bhts); print('SEEN', np.triu(P, 1).max(), P.max())\nc\n"
    Path("short.txt").write_text("To be")
    for command in "sample run --prompt To --tokens 1", "eval run short.txt":
        assert printed(finish(start(program, command, "--debug"), typed)[0]) == ["0.0 1.0"]


@pytest.mark.parametrize("flags", [TINY, "--preset quick"], ids=["forward", "backward"])
def test_jax_debug_nans_leads_to_the_line(flags):
    process = start(PRODUCT, flags, "--lr 1e9", JAX_DEBUG_NANS=1, JAX_DISABLE_MOST_OPTIMIZATIONS=1)
    _, errors = finish(process, status=1)
    functions = re.findall(r'jax_transformer.py", line \d+, in (\w+)', errors)
    assert "FloatingPointError: invalid value (nan) encountered in" in errors
    assert {"norm", "attention", "dense", "gelu"} & set(functions)


# ---- Nothing lost -------------------------------------------------------------------------------


def test_kills_and_signals_change_no_bit():
    command = PRODUCT, TINY, "--dropout 0.1 --steps 500 --log-every 1"
    finish(start(*command, "--out whole"))
    for step in 1, 40:  # with a save at every step, the kill is likely to land in one
        process = start(*command, "--out cut --save-every 1")
        wait_for_step(process, "cut", step)
        process.kill()
        process.communicate()
    for step, number in (100, signal.SIGINT), (250, signal.SIGTERM):
        process = start(*command, "--out cut --save-every 0")
        wait_for_step(process, "cut", step)
        process.send_signal(number)
        assert finish(process, status=130)[1] == ""
        assert Path(f"cut/optimizer-{log_of('cut')[-1]['step']}.safetensors").exists()
    finish(start(*command, "--out cut"))
    assert losses("cut") == losses("whole")
    for name in "model.safetensors", "optimizer-500.safetensors":
        assert Path("cut", name).read_bytes() == Path("whole", name).read_bytes()


def test_a_second_run_is_kept_out_and_ctrl_c_saves_with_no_reader():
    command = PRODUCT, TINY, "--steps 1000000 --log-every 5 --save-every 0 --out run"
    first = start(*command)
    wait_for_step(first, "run", 5)
    first.stdout.close()  # as `| tee` does on Ctrl-C
    assert "another run" in finish(start(*command), status=1)[1]
    first.send_signal(signal.SIGINT)
    first.wait(60)
    assert Path(f"run/optimizer-{log_of('run')[-1]['step']}.safetensors").exists()


def test_a_run_holds_its_folder_while_it_is_still_reading_its_text():
    os.mkfifo("slow.txt")
    first = start(PRODUCT, TINY.replace("text.txt", "slow.txt"), "--steps 1 --out run")
    with open("slow.txt", "w") as pipe:  # this returns when the first has begun to read
        assert "another run" in finish(start(PRODUCT, TINY, "--out run"), status=1)[1]
        pipe.write(PLAYS[:999])
    assert "saved in run" in finish(first)[0]


def test_two_ctrl_cs_while_compiling_end_it_cleanly():
    process = start(PRODUCT, "text.txt --n-layer 5 --n-ctx 24 --out run")
    assert any("compiling" in line for line in process.stdout)
    for _ in range(2):
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode in (130, -signal.SIGINT) and "terminate called" not in errors


def test_a_run_whose_terminal_hangs_up_is_saved():
    terminal, ours = os.openpty()
    flags = f"{TINY} --steps 1000000 --log-every 1 --save-every 0 --out run".split()
    with subprocess.Popen([sys.executable, PRODUCT, *flags], stdout=ours, stderr=ours) as process:
        try:
            wait_for_step(process, "run", 5)
            os.close(ours), os.close(terminal)  # writing to it now fails
            process.send_signal(signal.SIGHUP)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert Path(f"run/optimizer-{log_of('run')[-1]['step']}.safetensors").exists()
