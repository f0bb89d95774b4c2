"""An edit that a faster path cannot follow is warned of, and the remedy works."""

import pytest
from extras.support import SHAPE, edited, run
from processes import PRODUCT

import jax_transformer as jt
import test_transformer  # for its eight devices, too
from gpt2_extras import Lesson
from gpt2_extras.model import shortcuts

MASK = "visible_ts = distance_ts >= 0"
PREFIX = MASK, "visible_ts = (distance_ts >= 0) | (np.arange(S) < 150)"
MEAN = "return surprise_bt.mean(where=Y_bt >= 0)"
BY_ROW = MEAN, "return (surprise_bt.sum(1) / (Y_bt >= 0).sum(1)).mean()"
EDITS = [
    (PREFIX, {"blocks", "cache"}),
    ((MASK, "visible_ts = np.tril(np.ones((T, S), bool))"), {"blocks", "cache"}),
    ((MASK, "visible_ts = distance_ts >= -1"), {"blocks", "cache"}),
    ((MASK, "visible_ts = (distance_ts >= 0) | (np.arange(S) < 8)"), {"cache"}),
    ((MASK, "visible_ts = np.tril(np.ones((T, T), bool))"), {"blocks", "cache"}),  # they raise
    (("sqrt(Q_bhtk.shape[-1])", "log(1 + K_bhsk.shape[2])"), {"blocks", "cache"}),
    (("    D = X_btd.shape[-1]\n", "    D, X_btd = X_btd.shape[-1], X_btd.cumsum(1)\n"), {"cache"}),
    ((MEAN, f"{MEAN} + 0.01 * logits_btv.var(0).mean()"), {"parts", "uneven parts"}),
    (BY_ROW, {"uneven parts"}),
    ((MASK, "visible_ts = (distance_ts >= 0) & (distance_ts < 4)"), set()),
    (('cx.scope(f"h.{i}")', 'cx.scope("h.0")'), set()),
]  # fmt: skip


def warned(lesson, capsys):
    config, found = lesson.Config(n_ctx=300, n_embd=16, n_head=2), set()
    for name in shortcuts._SHORTCUTS:
        shortcuts.check_shortcuts(Lesson(vars(lesson)), config, name)
        found |= {name} if capsys.readouterr().err else set()
    return found


@pytest.mark.parametrize("edit, expected", EDITS, ids=[edit[1] for edit, _ in EDITS])
def test_the_shortcuts_that_an_edit_breaks_are_named(edit, expected, capsys):
    assert warned(edited(edit), capsys) == expected


RESTART = (
    "axis=0) + position_td",
    "axis=0) + position_td * ((X_bt == config.n_vocab - 1).cumsum(1) == 0)[..., None]",
)
MORE_KEYS = (
    "    A_bhtk = cx.mark(",
    "    K_bhtk, V_bhtk = (jnp.pad(A, np.diag([0, 0, 4, 0])[:, 2:]) for A in (K_bhtk, V_bhtk))\n"
    "    A_bhtk = cx.mark(",
)


@pytest.mark.parametrize(
    "edits, n_ctx, name, is_warned",
    [
        ([RESTART], 64, "cache", True),
        ([(MASK, "visible_ts = (distance_ts >= 0) | (np.arange(S) < 4)")], 64, "cache", True),
        ([MORE_KEYS, (MASK, "visible_ts = distance_ts >= -4")], 128, "blocks", True),
        ([("0.044715", "0.04")], 2, "cache", False),
        ([("0.044715", "0.04")], 3, "cache", False),
    ],
)
def test_short_contexts_and_prompts_are_judged_rightly(edits, n_ctx, name, is_warned, capsys):
    mine = edited(*edits)
    shortcuts.check_shortcuts(Lesson(vars(mine)), mine.Config(n_ctx=n_ctx, n_embd=16), name)
    assert bool(capsys.readouterr().err) == is_warned


def test_the_trial_does_not_swallow_a_print(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    jt.save_model("m", test_transformer.TINY, test_transformer.random_variables(), jt.Tokenizer())
    mine = edited(("    D = X_btd.shape[-1]\n", "    D = X_btd.shape[-1]\n    print('in mlp')\n"))
    assert "in mlp" in run("sample m --prompt To --tokens 2", mine)


def test_the_remedies_work(capsys):
    whole = "size = 256 if cx.config.dropout else 128", "size = 10**6"
    uncached = "cache = empty_cache(", "cache = None and ("
    assert not warned(edited(PREFIX, whole, uncached), capsys)


def test_each_command_warns_every_time_of_what_it_uses(capsys):
    mine = edited(PREFIX, BY_ROW)
    for command, expected in [
        (f"text.txt {SHAPE} --n-ctx 300 --steps 1 --out run", ["blocks of", "cache"]),
        ("sample run --tokens 1", ["`cache = None`"]),
        ("eval run text.txt --eval-tokens 9", ["`size = 10**6`"]),
        (f"text.txt {SHAPE} --n-ctx 99 --steps 1 --template {{line}}", ["cache", "--accumulate 1"]),
    ]:
        run(command, mine)
        lines = [line for line in capsys.readouterr().err.splitlines() if "other numbers" in line]
        assert all(words in line for words, line in zip(expected, lines, strict=True))


def test_the_released_lesson_passes_and_is_spared_the_trial_and_so_is_a_file_that_has_passed(
    monkeypatch, capsys
):
    checksum = shortcuts._checksum(PRODUCT.read_bytes())
    assert shortcuts._AS_RELEASED == checksum, f"set _AS_RELEASED to 0x{checksum:08X}"
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    copy = edited(("import math\n", "import math\nmine = 1\n"))
    assert not warned(copy, capsys)
    monkeypatch.setattr(shortcuts, "_differs", lambda *args: True)
    assert not warned(copy, capsys) and not warned(jt, capsys)
    shortcuts.check_shortcuts(Lesson(vars(copy)), copy.Config(n_ctx=301), "cache")
    assert "cache" in capsys.readouterr().err  # the pass was for another config


def test_only_a_change_to_the_code_is_an_edit():
    source = PRODUCT.read_bytes()
    for old, new, is_edit in [
        (b"import math\n", b"import math  # mine\n", False),
        (b"A smooth max", b"A soft max", False),
        (b"gelu(X: Array)", b"gelu(\n    X: Array,\n)", False),
        (b"\n", b"\r\n", False),
        (b"0.044715", b"0.044716", True),
        (b"distance_ts >= 0", b"distance_ts > 0", True),
        (b"        return unembed(", b"    return unembed(", True),
        (b"import math\n", b"import math(\n", True),
    ]:
        assert old in source
        assert (shortcuts._checksum(source.replace(old, new)) != shortcuts._AS_RELEASED) == is_edit
