"""Stage 8: each bug shows its symptom, its hints reveal it, and only a true repair passes.

SEEDS=3 in the environment tries each symptom on three seeds.
"""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from processes import PRODUCT, ROOT, finish, start

import test_transformer  # noqa: F401  (it makes eight devices)

sys.path.append(str(ROOT / "docs/exercises"))

import check  # noqa: E402
from stage_8_bugs import commands, program  # noqa: E402
from stage_8_bugs.commands import BUGS  # noqa: E402


def written(number, *edits, mended=False):
    bug = BUGS[number]._replace(fault=[]) if mended else BUGS[number]
    path = Path(f"bug{number}.py")
    path.write_text(program._edited(program.source(number, bug), list(edits)))
    return path


class Output:
    def __init__(self, text):
        rows = re.findall(r"loss (\S+)  grad_norm (\S+)  val_loss (\S+)", text)
        self.loss, self.norm, self.val = np.float64(rows).T
        sample = eval(re.search(r"(?m)^b['\"].*", text)[0])[7:]
        self.variety = len({sample[i : i + 4] for i in range(77)}) / 77

    @property
    def learns(self):
        return 5.6 < self.loss[0] < 6.2 and 2.0 < self.loss[-1] < 2.45

    @property
    def is_healthy(self):
        return self.learns and self.val[-1] < 2.42 and self.norm[-1] < 0.75 and self.variety > 0.8


SYMPTOMS = {  # the others are right
    1: lambda it: it.loss[-1] == 0 and it.val[-1] > it.val[0] and it.variety < 0.05,
    2: lambda it: it.loss[0] > 7 and it.val[-1] > 2.5,
    3: lambda it: it.loss[-1] < 0.5 and it.val[-1] > it.val.min() + 1,
    4: lambda it: np.isnan([it.loss, it.val]).all(),
    5: lambda it: it.val[-1] < 1,
    6: lambda it: 2.6 < it.val.min() < 3.3 and it.val[-1] > it.val.min() + 0.3,
    7: lambda it: abs(it.loss[0] - 5.55) < 0.03 and it.val[-1] > 2.47 and it.norm.max() < 0.7,
    8: lambda it: it.loss[0] < 6.3 and it.val[-1] > 2.47,
    9: lambda it: it.learns and it.variety < 0.6,
    10: lambda it: 2.55 < it.val[-1] < 4 and (np.diff(it.val) < 0.02).all(),
    11: lambda it: it.learns and it.val[-3:].mean() > 2.7,
    12: lambda it: it.val[-1] > 2.55,
    13: lambda it: it.loss[0] < 6.2 and np.isnan(it.loss[1:]).all(),
    14: lambda it: it.learns and it.norm[0] > 5.5 and it.norm[-1] > 0.8,
}
REVEALED = {  # what the second hint's commands print
    1: r"(b'.{20,})\n\(Pdb\) \1\n",
    2: r"5\.54.*\n.*\(0\.1, np\.float32\(0\.31",
    3: r"\d{6}, \[(\d{1,3}, ){15}\d{1,3}\]",
    4: r"in attention\n +exp_bhts = ",
    5: r"(False,\s+){7}True,\s+True,\s+True,\s+True\]",
    6: r"\(Pdb\) \([1-9]\.\d+, 0\.00",
    7: r"final 0\.1[23]",
    8: r"'wpe.weight': 0\.97,\n 'wte.weight': 0\.0",
    9: r"\(Pdb\) \{\d+\}",
    10: r"\(0\.000\d+, 0\.0099\d+\)\n\(Pdb\) 0\.0099",
    11: r"b'(\\n){32}'\n\(Pdb\) Array\(\[2, 2\]",
    12: r"(?s)(h\.0\.attn\.values \S+\n)(h\.0\.attn\.scores \S+\n).*\1(?!\2)",
    13: r"in on_one_row\n +return jnp.where",
    14: r"\(Pdb\) (2\.0|1\.99)",
    15: r"(?s)Compiling (jit\()?draw[^\n]*\[1,7\].*Compiling (jit\()?draw[^\n]*\[1,8\]",
    16: r"Compiling (jit\()?<lambda>",
    17: r"\(Pdb\) 3\d\n",
    18: r"\(Pdb\) 1\d{5}\n",
    19: r"(?s)embedding bfloat16.*mlp\.hidden float32.*\(Pdb\) \([2-9], 13\)",
}


@pytest.mark.parametrize("seed", range(int(os.getenv("SEEDS", "1"))))
@pytest.mark.parametrize("number", BUGS)
def test_the_symptom_shows(number, seed):
    found = Output(finish(start(written(number), str(seed), PYTHONPATH=""))[0])
    shows = SYMPTOMS.get(number, lambda it: it.is_healthy)
    assert shows(found) and found.is_healthy == (number not in SYMPTOMS), vars(found)


def test_a_healthy_run_prints_what_the_first_lines_say():
    found = Output(finish(start(written(1, mended=True)))[0])
    shown = np.float64(re.findall(r"\d\.\d+", program.HEALTHY)).reshape(2, 3)
    np.testing.assert_allclose(np.c_[found.loss, found.norm, found.val][[0, -1]], shown, atol=0.1)
    assert found.is_healthy and not any(shows(found) for shows in SYMPTOMS.values())


@pytest.mark.parametrize("number", BUGS)
def test_the_hints_commands_reveal_it(number):
    path = written(number)
    typed = "".join(f"{line}\n" for line in commands.pdb_commands(BUGS[number], path))
    output = "".join(start("-m pdb", path).communicate(typed + "q\n" * 2, timeout=600))
    assert "***" not in output and re.search(REVEALED[number], output), output[-3000:]


def verdict(path, capsys):
    with pytest.raises(SystemExit) as ending:
        check.main([str(path)])
    output = " ".join(capsys.readouterr().out.split())
    assert (ending.value.code == 0) == ("is mended" in output)
    return output


COMPLAINTS = {15: "compiled the", 16: "compiled the", 17: "waited", 18: "built in", 19: "float32"}


@pytest.mark.parametrize("number", BUGS)
def test_it_is_not_mended_and_the_checker_does_not_say_where(number, capsys):
    output = verdict(written(number), capsys)
    assert COMPLAINTS.get(number, "not mended yet. It does not yet compute") in output
    assert not re.search("`|line ", output)


ROOT_OF_STD = "mean + std**0.5 * rng.standard_normal(shape, np.float32)"
STARTS = "np.linspace(SPLIT, len(TEXT) - config.n_ctx - 1, 64, dtype=int)"
WAIT = "int(state.step))\n"
LAGGED = "step)\n        step > 1 and float(before.step)\n        before = state\n"


@pytest.mark.parametrize(
    "number, edits",
    [
        (2, [ROOT_OF_STD, "np.float32(rng.normal(mean, std, shape))"]),
        (3, ["rng.integers(config.n_vocab, size", "rng.choice(len(text) - 99, size"]),
        (10, ["state._replace(step=steps_done)", "state"]),
        (11, [STARTS, "default_rng(0).integers(len(tokens) - 40, size=50)"]),
        (14, ["out_specs=WHOLE)", "out_specs=WHOLE, check_vma=False)"]),
        (15, ["jnp.array([window])", "jnp.array([window + [0] * (-len(window) % 16)])"]),
        (17, [WAIT, LAGGED]),
        (19, ["np.sqrt(2 / math.pi)", "0.7978845608"]),
    ],
)  # fmt: skip
def test_any_true_repair_passes_and_gets_the_reason(number, edits, capsys):
    assert BUGS[number].moral in verdict(written(number, *edits), capsys)


@pytest.mark.parametrize(
    "number, edits",
    [
        (4, ["(cx, probabilities_bhts)", "(cx, jnp.nan_to_num(probabilities_bhts))"]),
        (5, ["distance_ts >= 0  #", "distance_ts > 0  #"]),
        (6, ["lr=0.01)", "lr=0.01, weight_decay=0.0)"]),
        (12, ["+ attn(cx.scope", "+ 0 * attn(cx.scope"]),
        (13, ["dropout=0.05", "dropout=0.0"]),
        (15, ["    @jax.jit\n    def draw", "    def draw"]),
        (17, [WAIT, "np.asarray(state.step))\n"]),
    ],
)  # fmt: skip
def test_hiding_the_symptom_does_not(number, edits, capsys):
    assert "not mended" in verdict(written(number, *edits), capsys)


def test_a_program_is_todays_part_one_and_no_comment_is_new():
    lesson = PRODUCT.read_text()
    assert (
        lesson[lesson.index("import") : lesson.index("# ==== PART TWO")] in program.healthy_source()
    )
    healthy = set(re.findall("# .*", program.healthy_source()))
    for number, bug in BUGS.items():
        assert set(re.findall("# .*", program.source(number, bug))) <= healthy


def test_a_file_is_never_overwritten_and_hints_come_one_by_one(capsys):
    check.main(["mine.py", "--bug", "3"])
    Path("mine.py").write_text(mine := Path("mine.py").read_text() + "# mine\n")
    with pytest.raises(SystemExit, match="mine.py exists"):
        check.main(["mine.py", "--bug", "4"])
    for expected in ["What to"], ["What to", "How to"], ["What to", "How to", "The cause"]:
        capsys.readouterr()
        check.main(["mine.py", "--hint"])
        assert re.findall("(?m)^(What to|How to|The cause)", capsys.readouterr().out) == expected
    check.main(["new.py", "--stage", "8"])
    assert Path("mine.py").read_text() == mine and "  19  " in capsys.readouterr().out
