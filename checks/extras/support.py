"""Shared by the extras' fast tests, which run the product inside this process."""

import contextlib
import io
import json
import sys
import types
from pathlib import Path

import pytest

import jax_transformer as jt

CHECKS = Path(__file__).parent.parent
FIXTURES = CHECKS / "fixtures"
PLAYS = (CHECKS.parent / "data/shakespeare.txt").read_text()
SHAPE = "--n-layer 1 --n-embd 16 --n-head 2 --n-ctx 16 --batch-size 8"
FLAGS = f"{SHAPE} --steps 6 --log-every 1 --save-every 2 --out run"
TRAIN = f"text.txt {FLAGS}"


def run(command, lesson=jt):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        lesson.main(command.split() if isinstance(command, str) else command)
    return output.getvalue()


def edited(*edits):
    source = Path(jt.__file__).read_text()
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    module = sys.modules["mine"] = types.ModuleType("mine")
    module.__file__ = "mine.py"
    exec(compile(source, "mine.py", "exec"), vars(module))
    return module


def refusal(command, lesson=jt):
    with pytest.raises(SystemExit) as stop:
        run(command, lesson)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def log_of(folder="run"):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else bytes(content))


def gutenberg(book):
    """A made-up header and licence, with the first and the last words that real ones have."""
    start, end = (f"*** {w} OF THE PROJECT GUTENBERG EBOOK A TALE ***" for w in ("START", "END"))
    header = "The Project Gutenberg eBook of A Tale\n\nIt is for anyone's use.\n\n"
    licence = "Project Gutenberg's terms. " * 700 + "Write to hear about new\neBooks.\n\n"
    return f"{header}{start}\n\n{book}{end}\n{licence}"


def link(target, path):
    try:
        Path(path).symlink_to(target)
        Path(path).readlink()
    except OSError:
        pytest.skip("Windows lets only administrators and developers make links")


def with_merges(*merges):
    vocab = {token: i for token, i in jt.Tokenizer().vocab.items() if i < 256}
    vocab |= {"".join(pair): 256 + i for i, pair in enumerate(merges)}
    return jt.Tokenizer(vocab | {jt.END_OF_TEXT: len(vocab)}, merges)
