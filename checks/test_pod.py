"""A pod: two processes on 127.0.0.1, with two CPU devices each."""

import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
from processes import PLAYS, PRODUCT, ROOT, TINY, finish, log_of, losses, start, wait_for_step


@pytest.fixture(autouse=True)
def the_product_chooses_its_cache(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)


def free_address():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{free.getsockname()[1]}"


def pod(*commands, address=None, program=PRODUCT):
    address = address or free_address()
    shared = dict(
        JAX_COORDINATOR_ADDRESS=address,
        JAX_COORDINATOR_BIND_ADDRESS=address,
        JAX_NUM_PROCESSES=len(commands),
        JAX_NUM_CPU_DEVICES=2,
        JAX_DISABLE_MOST_OPTIMIZATIONS=1,
    )
    return [
        start(program, command, JAX_PROCESS_ID=i, **shared) for i, command in enumerate(commands)
    ]


def wait_for_line(process, words):
    assert any(words in line for line in process.stdout)


def test_a_pod_stops_together_resumes_renumbered_and_matches_one_process():
    command = f"{TINY} --dropout 0.1 --steps 100 --lr 0.001 --log-every 1 --eval-every 25"
    finish(start(PRODUCT, command, "--out alone", JAX_NUM_CPU_DEVICES=4))

    hosts = pod(*(f"{command} --shard-adam --out {folder}" for folder in "ab"))
    wait_for_step(hosts[0], "a", 10)
    hosts[1].send_signal(signal.SIGINT)
    (first, errors), (second, _) = (finish(host, status=130) for host in hosts)
    assert "4 x cpu" in first and "step" not in second and "every worker" in errors
    step = log_of("a")[-1]["step"]

    hosts = pod(*[f"{command} --out a"] * 2)  # now the signal comes while it compiles
    wait_for_line(hosts[0], f"resuming at step {step}")
    hosts[1].send_signal(signal.SIGTERM)
    for host in hosts:
        finish(host, status=130)
    assert step < (step := log_of("a")[-1]["step"]) < 100

    hosts = pod(*(f"{command} --shard-adam --profile trace --out {folder}" for folder in "ba"))
    first, _ = (finish(host)[0] for host in hosts)
    assert f"resuming at step {step}" in first and not Path("b").exists()
    assert len(list(Path("trace").glob("host-[01]/**/*.xplane.pb"))) == 2
    np.testing.assert_allclose(losses("a"), losses("alone"), rtol=1e-4)
    assert log_of("a")[-1]["val_loss"] == pytest.approx(log_of("alone")[-1]["val_loss"], rel=1e-4)
    together, _ = (finish(host)[0] for host in pod(*["eval a text.txt"] * 2))
    alone, _ = finish(start(PRODUCT, "eval a text.txt"))
    assert re.findall(r"loss \d\.\d\d\d", together) == re.findall(r"loss \d\.\d\d\d", alone) != []


def test_weights_that_an_edit_cuts_among_hosts_are_saved_resumed_and_debugged(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    finish(start(ROOT / "docs/apply.py", "editing.md FSDP --out fsdp.py"))
    command = f"{TINY} --warmup 100 --log-every 1 --save-every 2"
    finish(start(PRODUCT, command, "--steps 6 --out alone", JAX_NUM_CPU_DEVICES=4))
    for more in "--steps 4", "--steps 6 --debug":
        for host in pod(*[f"{command} {more} --out pod"] * 2, program="fsdp.py"):
            finish(host)
    np.testing.assert_allclose(losses("pod"), losses("alone"), rtol=1e-4)


def test_a_pod_learns_and_scores_examples_as_one_process_does():
    lines = (f"{i}{' long' * 8 * (i % 12 == 0)}\n" for i in range(200))  # often on one host only
    Path("text.txt").write_text("".join(lines))
    flags = "--template {line} --n-ctx 48 --steps 12 --log-every 1"
    finish(start(PRODUCT, TINY, flags, "--out alone", JAX_NUM_CPU_DEVICES=4))
    for host in pod(*[f"{TINY} {flags} --out pod"] * 2):
        finish(host)
    np.testing.assert_allclose(losses("pod"), losses("alone"), rtol=1e-4)
    assert log_of("pod")[-1]["val_loss"] == pytest.approx(log_of("alone")[-1]["val_loss"], rel=1e-4)


def test_a_pod_lowers_a_loss_of_our_own_as_one_device_does(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("own.py").write_text("""
import numpy as np, jax_transformer as jt, tpu_utils
tpu_utils.initialize()
def rows(row_b):
    X_bt = row_b[:, None] + np.arange(8)
    return X_bt, np.where(np.arange(8) < row_b[:, None] % 8, X_bt, -1), {"weight_b": row_b / 8}
def loss(cx, X_bt, Y_bt, more):
    total_b = more["weight_b"] * jt.surprises(cx, X_bt, Y_bt).sum(1)
    return {"loss": total_b.mean(), "weight": more["weight_b"].mean(), "count": len(X_bt)}
config, recipe = jt.Config(n_layer=1, n_embd=8), jt.Recipe(steps=2, batch_size=8)
for _, metrics in jt.train(config, recipe, rows, loss=loss):
    print("SEEN", *(float(metrics[name]) for name in ("loss", "grad_norm", "weight")))
""")
    processes = [start("own.py", JAX_NUM_CPU_DEVICES=1), *pod("", "", program="own.py")]
    seen = [np.loadtxt(re.findall("SEEN (.*)", finish(process)[0])) for process in processes]
    np.testing.assert_allclose(seen[1:], [seen[0]] * 2, rtol=1e-4)
    assert seen[0][:, 2].tolist() == [3.5 / 8, 11.5 / 8]


def test_a_shortcut_that_fails_on_one_host_is_off_on_all(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("own.py").write_text("""
import jax, jax_transformer as jt, tpu_utils
tpu_utils.initialize()
def disagreement(fast, plain, real=jt.disagreement):
    return "differs" if jax.process_index() and fast.args[-1].cut else real(fast, plain)
jt.disagreement, jt.train_step = disagreement, lambda *how: (how[-1], {})
config, recipe = jt.Config(n_layer=1, n_embd=8, n_ctx=130), jt.Recipe(batch_size=4, shard_adam=True)
taken, _ = next(jt.train(config, recipe, list(range(200))))
print("SEEN", taken.blocked, taken.cut)
""")
    (first, note), (second, _) = map(finish, pod("", "", program="own.py"))
    assert "SEEN True False" in first and "SEEN True False" in second and "another host" in note


def test_hosts_that_disagree_all_stop_with_the_reason():
    Path("other.txt").write_text(PLAYS[6000:26000])
    shutil.copytree(ROOT / "checks/fixtures/run_format_2", "at2")
    finish(start(PRODUCT, TINY, "--steps 1 --out at1"))
    for first, second, reason in [
        (TINY, TINY.replace("text.txt", "other.txt"), "the text"),
        (TINY, TINY.replace("text.txt", "missing.txt"), "no file 'missing.txt'"),
        (f"{TINY} --out at1", f"{TINY} --out at2", "different steps"),
        ("eval at1 text.txt", "eval at1 other.txt", "the text"),
    ]:
        for host in pod(first, second):
            errors = finish(host, status=1)[1]
            assert reason in errors and "Traceback" not in errors


def test_a_paused_host_is_waited_for_and_a_lost_one_ends_the_other_with_the_save():
    hosts = pod(*[f"{TINY} --steps 1000000 --log-every 50 --save-every 50 --out run"] * 2)
    wait_for_step(hosts[0], "run", 50)
    hosts[1].send_signal(signal.SIGSTOP)
    time.sleep(23)
    hosts[1].send_signal(signal.SIGCONT)
    wait_for_step(hosts[0], "run", log_of("run")[-1]["step"] + 100)
    hosts[1].kill()
    errors = hosts[0].communicate(timeout=200)[1]
    if "heartbeat" not in errors:  # now and then no collective fails, and JAX itself ends the host
        (step,) = re.findall(r"a host was lost.* the save of step (\d+) in run", errors)
        assert Path(f"run/optimizer-{step}.safetensors").exists()
        assert hosts[0].returncode == 1 and "Traceback" not in errors
    assert hosts[0].returncode and finish(start(PRODUCT, "sample run --tokens 1"))


@pytest.mark.parametrize(
    "host, fault", [(1, "1 / 0"), (0, "require(False, 'a bad id')"), (1, "sys.exit('a bad id')")]
)
def test_a_host_that_fails_alone_ends_the_pod_and_the_save_is_named(host, fault, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    line = "        previous = metrics\n"
    failing = f"{line}        step == 60 and jax.process_index() == {host} and {fault}\n"
    Path("mine.py").write_text(PRODUCT.read_text().replace(line, failing))
    hosts = pod(*[f"{TINY} --steps 99 --save-every 25 --out run"] * 2, program="mine.py")
    wait_for_step(hosts[0], "run", 50)
    assert [process.wait(90) for process in hosts] == [1, 1]  # JAX would wait for 300 seconds
    other, failed = (hosts[i].stderr.read() for i in (1 - host, host))
    assert re.search("a host was lost.* step 50 in run", other) and "stack trace" not in other
    assert "a bad id" in failed or re.search("(?s)step 50 in run.*ZeroDivisionError", failed)


SCRIPT = """
import os, sys, time, jax, numpy as np, jax_transformer as jt, tpu_utils
tpu_utils.initialize()
def rows(row_b):
    if row_b[0] > 20 and jax.process_index() == {host}:
        {fault}
    return (np.ones((len(row_b), 4), int),) * 2
jax.config.update("jax_disable_most_optimizations", True)
for _ in jt.train(jt.Config(n_layer=1, n_embd=4), jt.Recipe(steps=9, batch_size=4), rows):
    pass
"""


@pytest.mark.parametrize(
    "host, fault, reason",
    [
        (1, "1 / 0", "host 1 failed with ZeroDivisionError"),
        (0, "sys.exit()", "host 0 ended while the others still needed it"),
        (1, "os._exit(3)", "its connection broke|heartbeat"),
    ],
)
def test_however_a_host_of_a_script_ends_the_other_does_and_says_why(
    host, fault, reason, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("own.py").write_text(SCRIPT.format(host=host, fault=fault))
    hosts = pod("", "", program="own.py")
    assert all(process.wait(200) for process in hosts)  # JAX would wait for 300 seconds
    assert re.search(reason, hosts[1 - host].stderr.read())


def test_a_host_may_work_on_alone_after_the_others_have_finished(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    alone = "time.sleep(9 * jax.process_index()); print('saved')"
    Path("own.py").write_text(SCRIPT.format(host=0, fault="pass") + alone)
    assert all("saved" in finish(host)[0] for host in pod("", "", program="own.py"))


def test_a_pod_whose_reader_leaves_ends_without_waiting():
    hosts = pod(*[f"{TINY} --steps 1000000 --log-every 1 --out run"] * 2)
    wait_for_line(hosts[0], "devices")
    hosts[0].stdout.close()  # as `| head` does
    assert hosts[0].wait(100) == 141 and hosts[1].wait(100) != 0


def test_a_host_that_turns_out_to_be_alone_gives_up_the_port_and_takes_sigterm(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    address = free_address()
    (training,) = pod(f"{TINY} --steps 1000000 --save-every 5 --out run", address=address)
    wait_for_step(training, "run", 15)
    finish(*pod("sample run --tokens 1", address=address))
    training.terminate()
    finish(training, status=130)
    assert list(Path(os.environ["XDG_CACHE_HOME"]).glob("jax_transformer/*train_step*"))
    (early,) = pod(f"{TINY} --steps 1000000 --n-layer 2", address=address)
    wait_for_line(early, "training for")
    early.terminate()
    finish(early, status=-signal.SIGTERM)
