"""A folder of every released format opens whole, and goes on from where it was."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FIXTURES, PLAYS, contents, gutenberg, log_of, refusal, run, write

import jax_transformer as jt
from test_transformer import close

TEXT = PLAYS[5000:9000]
IDS = np.array(list(TEXT.encode()), "<u2")


def table(space=""):
    return {"x.csv": "q,a\n" + "".join(f"is it {i}{space},{'ny'[i % 2]}\n" for i in range(40))}


FILES = {  # what each fixture was trained on, if not text.txt; all but the last now read otherwise
    "1_joined": {"set/input.txt": TEXT, "set/train.bin": IDS[:3000], "set/val.bin": IDS[3000:]},
    "3_joined": {
        f"set/{name}.txt": TEXT[first : first + 1000]
        for name, first in [("train", 0), ("valid", 2000), ("test", 3000)]
    },
    "4_sources": {
        f"code/{name}.py": TEXT[1000 * i :][:1000]
        for i, name in enumerate(["model", "train", "test_model"])
    },
    "4_spaces": table(" "),
    "5_book": {"book.txt": gutenberg(TEXT)},
    "5_copies": {f"set/{name}.csv": table()["x.csv"] for name in ("qa", "qa (1)")},
    "6_book": {"book.txt": gutenberg(TEXT) + TEXT[::-1]},
    "6_joined": {
        f"set/{name}.txt": TEXT[1000 * i :][:1000]
        for i, name in enumerate(["train_data", "val", "test"])
    },
    "6_set": {
        f"set/{name}.txt": TEXT[1000 * i :][:1000]
        for i, name in enumerate(["train", "val", "train_extra", "notes"])
    },
    "6_labels": {"x.csv": "q,a\n" + "".join(f"{i % 12},name {i}\n" for i in range(240))},
    "4_examples": table(),
}
NAMES = sorted(path.name.removeprefix("run_format_") for path in FIXTURES.glob("run_format_*"))


def stored(path):
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], "<f4")
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def set_up(name):
    """Gives the name of its text."""
    shutil.copytree(FIXTURES / f"run_format_{name}", "run")
    files = FILES.get(name, {"text.txt": TEXT})
    for path, content in files.items():
        write(path, content)
    return Path(next(iter(files))).parts[0]


@pytest.mark.parametrize("name", NAMES)
def test_it_goes_on_from_its_weights_adams_state_and_its_step(name, monkeypatch, capsys):
    text, given, real = set_up(name), [], jt.train
    weights, adam = stored("run/model.safetensors"), stored("run/optimizer-2.safetensors")
    assert run("sample run --prompt To --tokens 1").startswith("To")
    monkeypatch.setattr(
        jt, "train", lambda *how, **more: given.append(how[4]) or real(*how, **more)
    )
    for steps in 3, 4:
        run(f"{text} --steps {steps} --log-every 1 --out run")
    state = given[0]
    arrays = {f"{k}.{p}": A for k in ("mean", "square") for p, A in getattr(state, k).items()}
    for found, expected in (state.variables, weights), (arrays, adam):
        np.testing.assert_equal({path: A.ravel() for path, A in found.items()}, expected)
    assert state.step == 2 and [entry["step"] for entry in log_of()][-2:] == [3, 4]
    is_reread = name in list(FILES)[:-1]
    assert capsys.readouterr().err.count("reads or splits") == is_reread
    shutil.copytree(FIXTURES / "run_format_2", "other")
    assert ("may have trained on" in run("compare run other")) == is_reread
    if name == "4_examples":  # as its own release goes on
        close(log_of()[2]["loss"], 5.38223)


@pytest.mark.parametrize("name", NAMES)
def test_another_text_of_the_same_name_and_size_is_refused_with_the_save_untouched(name):
    text = set_up(name)
    before = contents()
    for path in [*Path(text).glob("*")] or [Path(text)]:
        changed = path.read_bytes().replace(b"e", b"o").replace(b"it", b"at")
        path.write_bytes(changed if name[-4:] != "book" else gutenberg(TEXT.lower()).encode())
    for flags in "", "--encoding cp1252":
        assert re.search("not the run.*--init run", refusal(f"{text} {flags} --steps 3 --out run"))
    assert {name: data for name, data in contents().items() if name != ".lock"} == before


def test_a_text_that_has_been_moved_is_known():
    Path(set_up("5_book")).rename("moved.txt")
    assert "resuming at step 2" in run("moved.txt --steps 3 --out run")


def test_a_later_release_that_reads_otherwise_knows_the_files_by_their_bytes(monkeypatch):
    Path(set_up("7")).rename("moved.txt")
    monkeypatch.setattr("gpt2_extras.model.run_note.VERSION", 8)
    monkeypatch.setattr("gpt2_extras.text.corpus.read_text", lambda *how: iter([TEXT.upper()]))
    write("other.txt", TEXT.swapcase())
    assert "not the run" in refusal("other.txt --steps 3 --out run")
    assert "resuming at step 2" in run("moved.txt --steps 3 --out run")


def test_another_template_or_validation_text_is_refused():
    text = set_up("4_spaces")
    write("val.csv", "q,a\n1,2")
    for flags in "--template {q}={a}", "--val val.csv":
        assert "this is not the run" in refusal(f"{text} {flags} --steps 3 --out run")


def test_a_finished_run_of_an_earlier_release_takes_its_own_command_again():
    assert "nothing is trained" in run(f"{set_up('5')} --steps 2 --out run")
