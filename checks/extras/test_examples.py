"""--template: records become examples, and only their answers are learnt and scored."""

import json
import re
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from support import SHAPE, contents, log_of, refusal, run, with_merges, write

import jax_transformer as jt
from gpt2_extras.run.material import each_example_once
from gpt2_extras.text.corpus import Source
from gpt2_extras.text.examples import Template, read_examples
from gpt2_extras.text.records import read_records
from test_transformer import TINY

RECORDS = [["a, b; c", 'say "hi"'], ["two\nlines", "{q} \\n"], ["é", "1.50"], ["none", ""]]
CLEAN = 'q,a\n"a, b; c","say ""hi"""\n"two\nlines",{q} \\n\né,1.50\nnone,\n'
SPREADSHEET = (
    '\ufeff\r\n;;\r\nid;a;q ;\r\n1;"say ""hi""";"a, b; c";\r\n;;;\r\n'
    '2;{q} \\n;"two\r\nlines";\r\n\r\n3;1.50;é;\r\n4;;none'
)
OBJECTS = [{"a": a, "q": q, "more": [None]} for q, a in RECORDS]
SUMS = "a,b,sum\n" + "".join(f"{a},{b},{a + b}\n" for a in range(10) for b in range(10))
ADD = f"sums.csv --template {{a}}+{{b}}={{sum}} {SHAPE} --log-every 1"


def examples(content, template="{line}", name="x.txt", tokenizer=None, n_ctx=64):
    write(name, content)
    sources = [Source(Path(name))]
    return read_examples(sources, Template(template), tokenizer or jt.Tokenizer(), "utf-8", n_ctx)


@pytest.mark.parametrize(
    "name, content",
    [
        ("x.csv", CLEAN),
        ("X.CSV", SPREADSHEET),
        ("x.csv", "sep=,\n" + CLEAN),
        ("x.csv", 'q, a\n"a, b; c", "say ""hi"""\n"two\nlines", {q} \\n\né, 1.50\nnone, \n'),
        (
            "x.tsv",
            'q\ta\na, b; c\tsay "hi"\n"two\nlines"\t{q} \\n\né\t1.50\nnone\t'.encode("utf-16"),
        ),
        ("x.jsonl", "\n\n".join(map(json.dumps, OBJECTS)).replace('"1.50"', "1.50")),
        ("x.json", "\n".join(map(json.dumps, OBJECTS))),
        ("x.json", json.dumps(OBJECTS)),
        ("x.json", "\ufeff\n" + json.dumps(OBJECTS, indent=2, ensure_ascii=False)),
    ],
)
def test_every_format_gives_the_same_records(name, content):
    write(name, content)
    assert list(read_records(Path(name), "utf-8", ["q", "a"])) == RECORDS


def test_a_texts_lines_are_its_records_however_long():
    write("x.txt", "one\r\n\n \n two\u2028\x0c \n" + "long " * 200_000)
    found = list(read_records(Path("x.txt"), "utf-8", ["line"]))
    assert found == [["one"], [" two\u2028\x0c "], ["long " * 200_000]]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.jsonl", '{"q":1,"a":2}\n\n{"q":1,"b":2}', "line 3 has no field 'a'; .* 'q', 'b'"),
        ("x.jsonl", '{"q":1,"a":2}\n{"q":1,\n{"q":1,"a":2}', "line 2 is not valid JSON"),
        ("x.jsonl", '{"q":1,"a":2}{"q":1,"a":2}', "line 1 goes on"),
        ("x.jsonl", '{"q":1,"a":null}', "line 1 has null in 'a'"),
        ("x.jsonl", '{"q":[],"a":1}', "line 1 has a list in 'q'"),
        ("x.jsonl", r'{"q":"\ud83d","a":1}', "line 1 has half of a character"),
        ("x.json", '[\n{"q":1,"a":2},\n\n{"q":\n1}\n]', "line 4 has no field 'a'"),
        ("x.json", '[{"q":1,"a":2},\n7]', "line 2 is not an object"),
        ("x.json", '[{"q":1,"a":2}', "line 1 is not valid JSON"),
        ("x.json", '[{"q":1,"a":2}]\n[]', "goes on after its array"),
        ("x.json", "[" * 10**5, "nested too deeply"),
        ("x.json", "[]", "holds no records"),
        ("x.csv", "q;answer\n1;2", "line 1 has no field 'a'; its fields are 'q', 'answer'"),
        ("x.csv", 'q,a\n"1\n1",2\n3\n', "line 4 has no field 'a'; its fields are 'q'"),
        ("x.csv", "q,a,\n1,2,3\n", "line 2 has more cells than the header, 'q', 'a'"),
        ("x.csv", 'q,a\n1,2\n1,"2\n3,4\n', "line 3 is a broken row"),
        ("x.csv", "q,a,a\n1,2,3", "two columns 'a'"),
        ("x.csv", "q,a\n1," + "2" * 10**6, "1 of the 1 examples .* too long .* 1,000,001"),
        ("x.txt", "q,a\n1,2", "line 1 has no field 'q'; its fields are 'line'.*csv"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_refused_with_its_line(model, name, content, message):
    write(name, content)
    assert re.search(message, refusal(f"eval m {name} --template {{q}}{{a}}"))


@pytest.mark.parametrize(
    "template, prompt, answer",
    [
        (r"Q: {q}\nA: {a}", "Q: {a}\\n\nA:", " B"),
        (r"{{{ q }}}\t\\n{a}.", "{{a}\\n}\t\\n", "B."),
        ('{"q": "{q}", "a": "{a}"}', '{"q": "{a}\\n", "a": "', 'B"}'),
        ("{a}", "", "B"),
    ],
)
def test_the_answer_is_the_last_field_with_the_space_before_it(template, prompt, answer):
    template = Template(template)
    assert template.fill([{"q": r"{a}\n", "a": "B"}[n] for n in template.names]) == (prompt, answer)


def test_empty_answers_are_counted(capsys):
    assert len(examples("q,a\n1,\n2,b\nTotal,", "{q} {a}", "x.csv")) == 3
    assert "'a', is empty in 2 records of x.csv" in capsys.readouterr().err


def test_a_template_needs_a_field():
    assert "--template must name fields" in refusal("text.txt --template plain --init nowhere")


def test_rows_begin_as_a_sample_would_and_are_no_wider_than_the_longest():
    tokenizer = with_merges(("Ġ", "b"), ("a", "b"))  # 256 and 257, and 258 ends a text
    found = examples("q,a\na,b\naa,bc", "{q} {a}", "x.csv", tokenizer)
    X_bt, Y_bt = each_example_once(found[:1], 0)(np.arange(1))
    assert (X_bt.tolist(), Y_bt.tolist()) == ([[97, 256]], [[256, 258]])
    _, Y_bt = found.rows(np.arange(3), found.width)
    assert Y_bt.tolist() == [[256, 258, -1, -1], [-1, 256, 99, 258], [-1] * 4]
    X_bt, Y_bt = examples("q,a\na,b", "{q}{a}", "x.csv", tokenizer).rows(np.arange(1), 2)
    assert X_bt.tolist() == [[97, 98]]  # prompt and answer never merge
    X_bt, Y_bt = examples("ab", tokenizer=tokenizer).rows(np.arange(1), 2)
    assert (X_bt.tolist(), Y_bt.tolist()) == ([[258, 257]], [[257, 258]])


def test_each_pass_has_every_example_once_in_an_order_of_its_own():
    found = examples("\n".join("abcdefghijklm"))

    def passes(seed):
        Y_bt = each_example_once(found, seed)(np.arange(39))[1]
        return [bytes(row.tolist()) for row in Y_bt[:, 0].reshape(3, 13)]

    assert passes(0) == passes(0) and len({*passes(0), *passes(1)}) == 6
    assert {bytes(sorted(order)) for order in passes(0)} == {b"abcdefghijklm"}


def test_what_is_held_out_owes_nothing_to_the_order_and_has_no_copy_in_training():
    lines = [f"{i:04}" for i in range(2000)]

    def split(lines):
        parts = examples("\n".join(lines)).hold_out()
        return [
            [int(bytes(p.prompt_and_answer(i)[1].tolist())) for i in range(len(p))] for p in parts
        ]

    train, val = split(lines)
    assert len(val) == 200 and sorted(train + val) == list(range(2000))
    assert np.histogram(val, 4, (0, 2000))[0].min() > 30
    assert sorted(split(lines[::-1] + lines)[1]) == sorted(val + val)


def peak_of_reading(name, template):
    """In bytes."""
    tracemalloc.start()
    read_examples([Source(Path(name))], Template(template), jt.Tokenizer(), "utf-8", 2**16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_memory_goes_with_the_tokens_and_not_with_the_longest():
    """Padding every row to the longest would take 100 MB."""
    write("short.txt", "abc\n" * 5000 + "x")
    write("long.txt", "abc\n" * 5000 + "x" * 10_000)
    assert peak_of_reading("long.txt", "{line}") < 3 * peak_of_reading("short.txt", "{line}")


def test_eval_scores_the_answers_alone_and_counts_what_is_too_long(model, capsys):
    pairs = [("ab", "c"), ("x" * TINY.n_ctx, "y"), ("a", "bcd")]
    write("x.csv", "q,a\n" + "\n".join(map(",".join, pairs)))
    expected = []
    for q, a in pairs[::2]:
        ids = [*(q + a).encode(), 256]
        logits_tv = jt.activations(TINY, model, [ids[:-1]])["logits"][0]
        expected += [-jax.nn.log_softmax(logits_tv[t - 1])[ids[t]] for t in range(len(q), len(ids))]
    output = run("eval m x.csv --template {q}{a}")
    assert float(output.split()[1]) == pytest.approx(np.mean(expected), abs=1e-4)
    assert "(0 of 2 examples; 6 targets)" in output
    assert "1 of the 3 examples in x.csv are too long" in capsys.readouterr().err
    rows = [
        row.split("\t") for row in run("eval m x.csv --template {q}{a} --per-token").splitlines()
    ]
    assert [row[:4] for row in rows[2:4]] == [
        ["1", "3", "256", "<|endoftext|>"],
        ["3", "1", "98", "b"],
    ]
    assert [float(row[-1]) for row in rows[1:]] == pytest.approx(np.array(expected), abs=1e-4)


def test_the_share_of_right_answers_is_that_of_greedy_samples(capsys):
    write("sums.csv", SUMS)
    write("some.csv", "\n".join(SUMS.splitlines()[::4]))
    output = run(f"{ADD} --val some.csv --steps 60 --lr 0.02 --warmup 20 --log-every 0 --out run")
    config, variables, _ = jt.load_model("run")
    right = [
        bytes(
            jt.generate(config, variables, f"{a}+{b}=".encode(), tokens=3, temperature=0, end=256)
        )
        == total.encode()
        for a, b, total in (line.split(",") for line in SUMS.splitlines()[4::4])
    ]
    assert 0 < np.mean(right) < 1 and log_of()[-1]["val_right"] == np.mean(right)
    share = f"{np.mean(right):.2%} of answers wholly right"
    assert share in output and share in run("eval run some.csv --template {a}+{b}={sum}")
    assert "steps of 8 x 6" in output and "100% of the validation set" in output
    assert "plain text" not in capsys.readouterr().err


def test_a_resume_is_exact_and_keeps_the_template(monkeypatch):
    write("sums.csv", SUMS)
    run(f"{ADD} --steps 30 --out whole")
    train = jt.train

    def cut_short(*arguments):
        for step, update in enumerate(train(*arguments), 1):
            yield update
            if step == 15:  # in the second pass
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(jt, "train", cut_short)
        run(f"{ADD} --steps 30 --save-every 5 --out run")
    assert "not the run" in refusal("sums.csv --template {a}+{b}{sum} --out run")
    assert "resuming at step 15" in run("sums.csv --out run")
    assert contents()["model.safetensors"] == contents("whole")["model.safetensors"]


def test_fine_tuning_on_examples_takes_three_passes(model):
    write("sums.csv", SUMS)
    assert "33 steps of 8 x 6" in run("sums.csv --template {a}+{b}={sum} --init m --out run")
