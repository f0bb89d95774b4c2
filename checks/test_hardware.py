"""checks/hardware.py passes on CPU devices, and each of its checks fails on a planted fault."""

import re
from pathlib import Path

import hardware
import jax
import pytest
from extras.support import edited
from processes import ROOT, finish, start

import test_transformer  # noqa: F401  (it makes eight devices)
import tpu_utils


def test_it_passes_with_only_jax_and_numpy_and_its_limits_are_a_cpus():
    Path("pytest.py").write_text("raise ImportError")  # it comes first on the path
    emulating = dict(XLA_FLAGS="--xla_allow_excess_precision=false", JAX_NUM_CPU_DEVICES=2)
    output, errors = finish(start(ROOT / "checks/hardware.py", **emulating))
    lines, report = output.split("To paste into a report:")
    assert lines.count("\nok ") == 9 and "FAIL" not in lines and "note" not in errors
    assert re.search(rf"2 x cpu.*jax {jax.__version__}.*\nfailed: none\n(?s:.*)tokens/s", report)
    error, loss = (float(re.findall(rf"{it}: (\S+)", lines)[0]) for it in ("bfloat16", "quick"))
    assert error == pytest.approx(hardware.EMULATED_ERROR, rel=0.3)
    assert loss == pytest.approx(hardware.QUICK_LOSS, abs=0.02)
    assert f"{hardware.QUICK_LOSS}" in (ROOT / "README.md").read_text()


STEP = '    with jax.named_scope("adamw"):\n'
PLACE = "    state = tpu_utils.place("
COARSE = "X @ (weight if X.dtype == 'f' else weight.astype('float8_e5m2')).astype("
HALVED = "jax.tree.map(lambda A: A / (1 + (state.step > 0)), state.variables)"
FAULTS = {  # the check, the old text and the new, and words from each line that must fail
    "epsilon": ("logits", "variance_bt1 + 1e-5", "variance_bt1 + 1e-4", ["in float32"]),
    "float8": ("logits", "X @ weight.astype(", COARSE, ["bfloat16"]),
    "summed": (
        "gradients",
        STEP,
        f"    grads = jax.tree.map(lambda G: mesh.size * G, grads)\n{STEP}",
        ["all devices", "accumulation", "shard-adam"],
    ),
    "mask": ("shortcuts", "cx.start + jnp.arange(T)", "jnp.arange(T)", ["that are off"]),
    "position": ("shortcuts", "[:, start:], start)", "[:, start:], start // 2)", ["cached token"]),
    "rate": ("training", "update = -lr *", "update = -0.02 * lr *", ["val_loss of quick"]),
    "resume": (
        "training",
        PLACE,
        f"    state = state._replace(variables={HALVED})\n{PLACE}",
        ["resuming"],
    ),
    "error": ("logits", "def gelu(X: Array) -> Array:", "def gelu():", ["TypeError"]),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_its_check(name, capsys, monkeypatch):
    check, old, new, failing = FAULTS[name]
    some, real = jax.devices()[:2], tpu_utils.make_mesh
    monkeypatch.setattr(tpu_utils, "make_mesh", lambda devices=some: real(devices))
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert not hardware.main(edited((old, new)), [check])
    lines = re.findall("(?m)^FAIL.*", capsys.readouterr().out)
    assert all(words in line for words, line in zip(failing, lines, strict=True))


def test_a_chip_that_is_far_below_its_peak_fails(monkeypatch):
    monkeypatch.setitem(tpu_utils.PEAK_FLOPS, "cpu", 1e15)
    assert not next(hardware.speed(edited())).passes


def test_the_estimates_are_those_of_the_page():
    found = [
        hardware.estimated_hours(*how) for how in [("TPU v3", 8), ("TPU v5 lite", 4), ("x", 1)]
    ]
    assert found == ["10.0", "8.0", "none for this device"]
