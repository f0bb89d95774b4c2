"""What a run trains on, and what it validates on."""

import gzip
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import FLAGS, PLAYS, SHAPE, gutenberg, link, log_of, refusal, run, write

import jax_transformer as jt
from gpt2_extras.text import overlap, sets
from test_transformer import close, numpy_surprises

pytestmark = pytest.mark.usefixtures("model")  # "m" lends token files its vocabulary
IDS = np.array(list(PLAYS[5000:9000].encode()), "<u2")


def shard(ids):
    return np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").tobytes() + ids.tobytes()


def true_loss(ids):
    config, W, _ = jt.load_model("run")
    windows = [numpy_surprises(W, config, ids[i : i + 17]) for i in range(0, len(ids) - 1, 16)]
    return np.concatenate(windows).mean()


@pytest.fixture
def trained_on(monkeypatch):
    """All the ids that the lesson's loop is given."""
    given, real = [], jt.train

    def train(config, recipe, tokens, *rest):
        given.extend(tokens.read(0, len(tokens)).tolist())
        return real(config, recipe, tokens, *rest)

    monkeypatch.setattr(jt, "train", train)
    return given


@pytest.fixture
def prepared():
    write("prepared/input.txt", PLAYS[5000:9000])
    write("prepared/raw/copy.txt", PLAYS[5000:9000])
    write("prepared/test.bin", IDS)
    write("prepared/train.bin", IDS[:3700])
    write("prepared/val.bin", IDS[3700:])


def test_by_default_the_last_tenth_is_held_out(trained_on):
    run(f"text.txt {FLAGS}")
    assert trained_on == IDS[:3600].tolist()
    close(log_of()[-1]["val_loss"], true_loss(IDS[3600:]))


@pytest.mark.parametrize(
    "texts", ["prepared", "prepared/input.txt prepared/val.bin prepared/train.bin"]
)
def test_nanogpts_folder_is_used_as_it_was_meant(prepared, trained_on, texts):
    output = run(f"{texts} --tokenizer m {FLAGS}").replace(os.sep, "/")
    assert trained_on == IDS[:3700].tolist()
    close(log_of()[-1]["val_loss"], true_loss(IDS[3700:]))
    for words in "training on prepared/train.bin", "validating on prepared/val.bin":
        assert words in output
    assert "leaving out prepared/input.txt" in output
    close(float(run("eval run prepared").split()[1]), true_loss(IDS[3700:]))


def test_without_its_val_file_the_folders_raw_text_still_stays_out(prepared, trained_on):
    os.remove("prepared/test.bin")
    os.rename("prepared/val.bin", "held.bin")
    run(f"prepared --val held.bin --tokenizer m {FLAGS}")
    assert trained_on == IDS[:3700].tolist()
    assert "too good" in run(f"prepared --val prepared/input.txt --tokenizer m {FLAGS} --out other")


def test_a_text_named_beside_a_set_is_scored_too(prepared, trained):
    assert "(4,301 tokens)" in run("eval run prepared text.txt")


def test_the_fineweb_preset_uses_llm_cs_shards_likewise(monkeypatch):
    write("shards/web_val_000000.bin", shard(IDS[:200]))
    write("shards/web_train_000001.bin", shard(IDS[200:900]))
    write("shards/web_train_000002.bin", shard(IDS[900:]))
    read, real = [], jt.windows
    monkeypatch.setattr(jt, "windows", lambda c, ids, at: read.append(ids) or real(c, ids, at))
    output = run(f"shards --preset fineweb --tokenizer m {FLAGS}")
    assert "3,800 tokens to train on, 200 to validate on" in output and "step     6" in output
    assert read[0].read(0, 9999).tolist() == IDS[200:].tolist()


@pytest.mark.parametrize(
    "given, train, val, left_out",
    [
        ("train.jsonl valid.jsonl test.jsonl README.md", [0], [1], [2, 3]),
        ("wiki.train.raw wiki.dev.raw wiki.test.raw", [0], [1], [2]),
        ("train/a.txt train/b.txt validation/a.txt test/a.txt", [0, 1], [2], [3]),
        ("Train-00.csv TEST.csv LICENSE", [0], [], [1, 2]),
        ("train_data.txt val.txt test.txt", [0], [1], [2]),
        ("train.tsv dev_matched.tsv test_matched.tsv", [0], [1], [2]),
        ("train.jsonl validation.json", [0], [1], []),
        ("web_train_001.bin val.bin", [0], [1], []),
        ("train_a train_b val", [0, 1], [2], []),
        ("trainset.csv devset.csv testset.csv", [0], [1], [2]),
        ("TinyStoriesTrain.txt TinyStoriesValid.txt prepare.py", [0], [1], [2]),
        ("train.bin val.bin train.txt val.txt", [0], [1], [2, 3]),
        ("train/acid_test.txt test/night_train.txt", [0], [], [1]),
        ("a.py b.py c.py d.py e.py f.py train.sh test.sh", list(range(8)), [], []),
        ("night_train.txt b.txt", [0, 1], [], []),
        ("The_Train.txt The_Test.txt c.txt d.txt", [0, 1, 2, 3], [], []),
        ("The_Great_Train_Robbery.txt The_Acid_Test.txt c.txt d.txt", [0, 1, 2, 3], [], []),
        ("train-00000-of-00001-a09b74b3ef9c3b56.jsonl validation.jsonl.gz", [0], [1], []),
        ("train.py test.py", [0, 1], [], []),
        ("valid.txt test.txt", [0, 1], [], []),
        ("model.py train.py test_model.py test/a.py training/b.py", [0, 1, 2, 3, 4], [], []),
        ("train/a.py val/b.py", [0], [1], []),
    ],
)
def test_one_rule_sorts_files_of_every_kind(given, train, val, left_out):
    paths = [Path("test", name) for name in given.split()]  # that folder's own name says nothing
    for path in paths:
        write(path, str(path))
    sources = sets.choose_sources(["test"], [], [], "")
    found = sources.train, sources.val, sources.left_out
    assert [sorted(paths.index(s.path) for s in part) for part in found] == [train, val, left_out]
    assert not sources.doubtful
    scored = sorted(paths.index(source.path) for source in sets.to_score(["test"], [], "").val)
    assert scored == (val or left_out[:1] or train)


@pytest.mark.parametrize(
    "fields, taken",
    [([], "a.csv.gz b.md readme.txt"), (["q", "a"], "a.csv.gz"), (["line"], "b.md readme.txt")],
)
def test_a_folder_gives_the_files_that_suit_the_job(fields, taken):
    write("f/a.csv.gz", gzip.compress(b"q,a\n1,2"))
    write("f/b.md", "wide".encode("utf-16"))
    write("f/c.pyc", b"\xcb\r\r\n\0\0\0\0")
    write("f/d.jpg", b"\xff\xd8\xff\xe0")
    write("f/readme.txt", "about")
    sources = sets.choose_sources(["f"], [], fields, "")
    assert [source.path.name for source in sources.train] == taken.split()
    assert len(sources.train + sources.left_out) == 5
    assert sets.to_score(["f"], fields, "").val == sources.train


@pytest.mark.parametrize(
    "names, as_a_set, otherwise",
    [
        ("all.txt train.txt val.txt", "train.txt", "train.txt all.txt"),
        (
            "acid_test.txt c.txt night_train.txt",
            "night_train.txt",
            "acid_test.txt c.txt night_train.txt",
        ),
    ],
)
def test_where_names_leave_doubt_each_command_that_is_offered_runs(names, as_a_set, otherwise):
    for i, name in enumerate(names.split()):
        write(f"my data/{name}", PLAYS[1000 * i :][:1000])
    message = refusal(["my data", *FLAGS.split(), "--steps", "1"])
    assert not Path("run").exists()
    for command, trained in zip(message.split("`")[1::2], [as_a_set, otherwise], strict=True):
        output = run(shlex.split(command)[2:]).replace(f"my data{os.sep}", "")
        assert re.search(f"training on {trained.replace(' ', ', ')}(\n|, and)", output)
        shutil.rmtree("run")


def test_files_that_are_named_are_trained_on_unless_they_are_named_for_holding_out():
    names = "train.txt train_extra.txt more.txt val.txt d/train/a.txt d/test/a.txt".split()
    for name in names:
        write(name, name)
    sources = sets.choose_sources(names, [], [], "")
    found = [[names.index(s.path.as_posix()) for s in part] for part in sources[:4]]
    assert found == [[0, 1, 2, 4], [3], [5], []]


def test_a_run_and_eval_say_that_they_leave_a_licence_out(capsys):
    write("book.txt", gutenberg(PLAYS[:2000]))
    for command in f"book.txt {FLAGS}", "eval run book.txt":
        assert re.search("1,800 tokens to train on|2,000 tokens", run(command))
        assert "Project Gutenberg's header and licence in book.txt" in capsys.readouterr().err


def test_a_readme_does_not_stand_in_for_the_parquet_beside_it():
    write("f/README.md", PLAYS[:2000])
    write("f/data.parquet", b"PAR1\x15\0")
    for flags in "", "--template {q}{a}":
        assert "is Parquet" in refusal(f"f {flags} {FLAGS}")


def test_folders_that_are_named_one_by_one_form_a_set():
    for name in "train", "val", "test":
        write(f"data/{name}/a.txt", name)
    sources = sets.choose_sources(["data/train", "data/val/", "data/test"], [], [], "")
    found = sources.train, sources.val, sources.left_out
    assert [[s.path.read_text() for s in part] for part in found] == [["train"], ["val"], ["test"]]


def test_a_name_that_only_contains_the_letters_is_no_val_file():
    write("f/train.bin", IDS[:3000])
    write("f/medieval.bin", IDS[3000:])
    assert "3,600 tokens to train on, 400 to validate on" in run(f"f --tokenizer m {FLAGS}")


def test_val_names_the_validation_text_and_all_else_is_trained_on(trained_on):
    write("a", "To be, or not to be")
    write("b", "that is the question")
    run(f"text.txt --val a --val b {FLAGS}")
    assert trained_on == IDS.tolist()
    ids = np.array([*b"To be, or not to be", 256, *b"that is the question"])
    close(log_of()[-1]["val_loss"], true_loss(ids))
    assert "the validation text" in refusal(f"text.txt --val a {FLAGS}")
    assert "validating on a, b" in run("text.txt --out run")


@pytest.mark.parametrize("val", ["f/text.txt", "f", "link", "text.txt"])
def test_validating_on_the_training_text_is_refused(val):
    Path("f").mkdir()
    shutil.copy("text.txt", "f")
    link("f/text.txt", "link")
    assert "too good" in refusal(f"f --val {val} {FLAGS}")


def test_eval_can_stop_after_some_tokens(trained):
    words = run("eval run text.txt --eval-tokens 50").split()
    close(float(words[1]), true_loss(IDS[:50]))
    assert words[-2] == "(50"


@pytest.mark.parametrize("content", [b"Remember the milk.\n\n", b"\1\2\3", bytes(range(256))])
@pytest.mark.parametrize("flags", ["", "--tokenizer m"])
def test_a_stray_bin_among_texts_is_named(content, flags):
    write("f/a.txt", PLAYS[:3000])
    write("f/notes.bin", content)
    assert "notes.bin" in refusal(f"f {flags} {FLAGS}")


def test_tables_train_as_plain_text_and_say_so(capsys):
    write("rows.jsonl", '{"text": "To be"}\n' * 50)
    assert "step     6" in run(f"rows.jsonl {FLAGS}")
    (line,) = capsys.readouterr().err.splitlines()
    assert "rows.jsonl" in line and "plain text" in line and "--template" in line


def test_a_val_loss_that_was_lower_earlier_is_pointed_out():
    write("train", "ab" * 200)
    write("val", "aabb" * 50)
    output = run(f"train --val val {SHAPE} --steps 60 --lr 0.05 --eval-every 5 --out run")
    best = min((entry["val_loss"], entry["step"]) for entry in log_of())
    assert f"lower at step {best[1]}: {best[0]:.4f}" in output and f"--steps {best[1]}" in output
    assert "lower at" not in run(f"text.txt {FLAGS} --eval-every 2 --out other")


def test_a_copy_of_a_file_is_read_once_however_it_was_saved(trained_on):
    write("books/book.txt", PLAYS[5000:9000])
    write("books/book (1).txt", PLAYS[5000:9000].replace("\n", "\r\n").encode("utf-16"))
    output = run(f"books text.txt {FLAGS}")
    assert trained_on == IDS[:3600].tolist() and "warning" not in output
    assert f"leaving out {Path('books/book.txt')}, text.txt" in output


def test_novels_that_are_named_one_by_one_are_no_set():
    names = ["The Great Train Robbery.txt", "The Acid Test.txt"]
    for name in names:
        write(name, name)
    assert [str(s.path) for s in sets.choose_sources(names, [], [], "").train] == names


def test_zlib_is_a_baseline_only_if_it_beats_guessing():
    write("val", "ab")
    assert "by guessing\n" in run(f"text.txt --val val {FLAGS}")


@pytest.mark.parametrize("texts", ["books more.txt", "books --val copy.txt"])
def test_a_leak_is_reported_at_the_start_and_at_the_end(texts):
    write("books/a.txt", PLAYS[:9000])
    write("books/b.txt", PLAYS[9000:12000])
    write("copy.txt", PLAYS[9000:12000])
    write("more.txt", PLAYS[8000:12000])
    before, after = run(f"{texts} {FLAGS}").split("step     6")
    assert "100% of the validation text" in before and "100% of" in after.splitlines()[1]


def test_the_share_of_a_leak_is_measured_and_the_plays_have_none(monkeypatch):
    write("plays", PLAYS)
    plays, cut = jt.Corpus("plays", jt.Tokenizer()), len(PLAYS) * 9 // 10
    assert overlap.shared_part(plays[:cut], plays[cut:]) == 0
    straddling = plays[cut - 30_000 : cut + 70_000]
    assert overlap.shared_part(plays[:cut], straddling) == pytest.approx(0.3, abs=0.01)
    monkeypatch.setattr(overlap, "_PIECES", 2)  # as for a huge text: 2 x 262,144 of a million
    assert overlap.shared_part(plays, plays) == pytest.approx(2**19 / len(PLAYS), abs=0.01)
