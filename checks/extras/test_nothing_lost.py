"""On many made-up folders and tables: all that is given is trained on, held out, or named."""

import os
import random
from collections import Counter
from pathlib import Path

from support import PLAYS, gutenberg, write

import jax_transformer as jt
from gpt2_extras.text import sets
from gpt2_extras.text.corpus import Source
from gpt2_extras.text.examples import Template, read_examples

NAMES = {  # by what someone who gives a file that name means
    "train": "train train_data Train trainset training web_train_001 wiki.train train/a".split(),
    "held": "val valid dev_matched devset web_val_000 wiki.valid test TestSet val/a test/a".split(),
    "other": "notes all medieval contest The_Acid_Test The_Great_Train_Robbery more/a".split(),
    "no data": ["README"],
}
SCRIPTS = "train.sh test.sh train.py test_model.py prepare.py".split()


def made_up_folder(rng, folder):
    """Gives what each file is meant as, and the words of a command that names them all."""
    meant, suffix = {}, rng.choice([".txt", ".txt", ".csv", ".jsonl", ""])
    for kind, names in NAMES.items():
        for name in rng.sample(names, min(len(names), rng.choice([0, 1, 1, 2]))):
            meant[Path(folder, name + (".txt" if "The" in name else suffix or "_1"))] = kind
    for name in rng.sample(SCRIPTS, rng.choice([0, 0, 1, 5])):
        meant[Path(folder, name)] = "script"
    for path in meant:
        write(path, f"{path}\n")
    return meant, [folder] if rng.random() < 0.6 else sorted(map(str, meant))


def test_each_file_is_trained_on_held_out_or_named():
    rng, endings = random.Random(0), Counter()
    for number in range(400):
        meant, texts = made_up_folder(rng, f"f{number}")
        if not meant:
            continue
        train, val, left_out, doubtful, _ = sets.choose_sources(texts, [], [], "")
        assert Counter(source.path for source in train + val + left_out) == Counter(list(meant))
        is_set = {"train", "held"} <= set(meant.values())
        endings["refused" if doubtful else "a set" if is_set else "all"] += 1
        if doubtful:
            continue
        trained = {source.path for source in train}
        for path, kind in meant.items():
            if kind in ("train", "other") or "held" not in meant.values():
                assert path in trained, (path, texts)
            if kind == "held" and is_set:
                assert path not in trained, (path, texts)
    assert min(endings.values()) > 40 and len(endings) == 3


def test_each_record_is_trained_on_held_out_or_counted_and_no_label_is_held_out_whole():
    rng = random.Random(0)
    for _ in range(100):
        sizes = rng.choices([1, 1, 2, 3, 10, 60], k=rng.choice([2, 5, 18, 40]))
        rows = [(f"p{i}", f"a{n}") for i, size in enumerate(sizes) for n in range(size)]
        rows += rng.choices(rows, k=rng.choice([0, 9]))
        too_long = [("p", "a" * 99)] * rng.choice([0, 2])
        write("x.csv", "\n".join(map(",".join, [("q", "a"), *rows, *too_long])))
        found = read_examples([Source(Path("x.csv"))], Template("{q}{a}"), jt.Tokenizer(), "", 32)
        train, val = (
            [
                tuple(bytes(ids.tolist()).decode() for ids in part.prompt_and_answer(i))
                for i in range(len(part))
            ]
            for part in found.hold_out(found.units())
        )
        assert Counter(train + val) == Counter(rows) and found.left_out == len(too_long)
        assert train and val and not set(train) & set(val)
        assert {f"p{i}" for i, size in enumerate(sizes) if size >= 10} <= {q for q, _ in train}


def test_each_byte_of_ones_own_is_kept_however_it_is_joined_to_books():
    rng = random.Random(0)
    for _ in range(40):
        parts = [
            "A" + PLAYS[rng.randrange(9999) :][: rng.choice([9, 3000, 25_000, 250_000])]
            for _ in range(rng.randint(1, 4))
        ]
        write("a", "".join(rng.choice([gutenberg, str])(part) for part in parts))
        corpus = jt.Corpus("a", jt.Tokenizer())
        assert corpus.read(0, len(corpus)).astype("u1").tobytes().decode() == "".join(parts)
        assert bool(corpus.licensed) == (os.path.getsize("a") > len(corpus))
