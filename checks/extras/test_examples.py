"""--template: records become examples, and only their answers are learnt and scored."""

import json
import re
import tracemalloc
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from support import FLAGS, refusal, run, with_merges, write

import jax_transformer as jt
from gpt2_extras.run.material import each_example_once
from gpt2_extras.text.corpus import Source
from gpt2_extras.text.examples import Template, read_examples
from gpt2_extras.text.records import read_records
from test_transformer import TINY


def held_out(*how):
    found = examples(*how)
    return found.hold_out(found.units())


def examples(content, template="{line}", name="x.txt", tokenizer=None, n_ctx=64):
    write(name, content)
    sources = [Source(Path(name))]
    return read_examples(sources, Template(template), tokenizer or jt.Tokenizer(), "", n_ctx)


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


@pytest.mark.parametrize("template, spaces", [("{q} {a}", " "), ("{q}  {a}", "  "), ("{q}{a}", "")])
def test_how_a_cell_ends_does_not_change_the_answer(template, spaces):
    found = examples("q,a\nfine day ,yes\nwet day,yes\n  ,yes", template, "x.csv")
    answers = {bytes(found.prompt_and_answer(i)[1].tolist()).decode() for i in range(3)}
    assert answers == {f"{spaces}yes"} and found.commonest() == 3


@pytest.mark.parametrize("after", ["", "<|endoftext|>", r"<|endoftext|>\n"])
def test_an_answer_has_one_end_token(after):
    found = examples("a\nb\nb<|endoftext|>", "{a}" + after, "x.csv")
    assert found.rows(np.arange(2), 3)[1].tolist() == [[98, 256, -1]] * 2
    assert Template("{q} {a}." + after).last_field(" b.", jt.END_OF_TEXT) == "b"


def test_the_hint_for_a_chat_leads_to_its_last_two_turns(model):
    roles = "system", "user", "assistant"
    write("x.jsonl", json.dumps({"messages": [{"role": r, "content": r[0]} for r in roles]}))
    template = "".join(re.findall(r"\{.*?\}", refusal("eval m x.jsonl --template {messages}")))
    found = examples(Path("x.jsonl").read_text(), template, "x.jsonl")
    assert [bytes(ids.tolist()) for ids in found.prompt_and_answer(0)] == [b"u", b"a"]


def test_answers_are_printed_in_their_own_letters_but_control_codes_are_not(model):
    write("x.jsonl", json.dumps({"q": "हाँ\x1b\x9b\u2028"}))
    output = run("sample m --prompts x.jsonl --template {q}{a} --tokens 0")
    assert output == '{"prompt": "हाँ\\u001b\\u009b\\u2028", "answer": ""}\n'


def test_eval_says_when_it_scores_only_the_first_examples(model, capsys):
    write("x.txt", "a\n" * 10 + "b\n" * 10)
    run("eval m x.txt --template {line} --eval-tokens 15")
    assert "only the first 5 of 20 examples" in capsys.readouterr().err


def test_empty_answers_are_counted(capsys):
    assert len(examples("q,a\n1,\n2,b\nTotal,", "{q} {a}", "x.csv")) == 3
    assert "'a', is empty in 2 records of x.csv" in capsys.readouterr().err


def test_an_example_that_just_fits_the_context_is_kept():
    found = examples("abc\nabcd", n_ctx=4)  # the start token is fed, and the end token is not
    assert (len(found), found.width, found.left_out) == (1, 4, 1)


def test_a_template_needs_a_field():
    assert "--template must name fields" in refusal("text.txt --template plain --init nowhere")


def test_rows_begin_as_a_sample_would_and_are_no_wider_than_the_longest():
    tokenizer = with_merges(("Ġ", "b"), ("a", "b"))  # 256 and 257, and 258 ends a text
    found = examples("q,a\na,b\naa,bc", "{q} {a}", "x.csv", tokenizer)
    X_bt, Y_bt = each_example_once(found[:1], 0, 1)(np.arange(1))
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
        Y_bt = each_example_once(found, seed, 39)(np.arange(39))[1]
        return [bytes(row.tolist()) for row in Y_bt[:, 0].reshape(3, 13)]

    assert passes(0) == passes(0) and len({*passes(0), *passes(1)}) == 6
    assert {bytes(sorted(order)) for order in passes(0)} == {b"abcdefghijklm"}


def test_what_is_held_out_owes_nothing_to_the_order_and_has_no_copy_in_training():
    lines = [f"{i:04}" for i in range(2000)]

    def split(lines):
        parts = held_out("\n".join(lines))
        return [
            [int(bytes(p.prompt_and_answer(i)[1].tolist())) for i in range(len(p))] for p in parts
        ]

    train, val = split(lines)
    assert len(val) == 200 and sorted(train + val) == list(range(2000))
    assert np.histogram(val, 4, (0, 2000))[0].min() > 30
    assert sorted(split(lines[::-1] + lines)[1]) == sorted(val + val)


@pytest.mark.parametrize(
    "sizes, held",
    [([3] * 100, 30), ([9] * 10, 9), ([1] * 50, 5)],
)
def test_a_prompt_stays_on_one_side(sizes, held):
    rows = [f"{q},{a}" for q, size in enumerate(sizes) for a in range(size)]
    train, val = held_out("\n".join(["q,a", *rows]), "{q}={a}", "x.csv")
    prompts = [{p.prompt_and_answer(i)[0].tobytes() for i in range(len(p))} for p in (train, val)]
    assert not prompts[0] & prompts[1] and len(val) == held


@pytest.mark.parametrize("sizes", [[50, 50], [5] * 3, [9400, 3700, 2000, 1000, 700] + [250] * 13])
def test_about_a_tenth_of_each_label_is_held_out(sizes):
    rows = [f"{chr(65 + i)},name {n}" for i, size in enumerate(sizes) for n in range(size)]
    train, val = held_out("\n".join(["language,name", *rows]), "{language}: {name}", "x.csv")
    held = Counter(val.prompt_and_answer(i)[0][0] - 65 for i in range(len(val)))
    assert len(val) == len(rows) // 10 == len(rows) - len(train)
    for i, size in enumerate(sizes):
        assert abs(held[i] - size / 10) < size**0.5  # over three standard deviations


def test_a_copy_as_val_is_refused_and_prompts_that_it_shares_are_no_leak(capsys):
    rows = [f"Okay {i % 30}.,reply {i}\n" for i in range(90)]
    write("a.csv", "q,a\n" + "".join(rows[:80]))
    write("copy.csv", "q,a\n" + "".join(rows[79::-1]))
    write("b.csv", "q,a\n" + "".join(rows[80:]))
    command = f"a.csv --template {{q}}{{a}} {FLAGS} --n-ctx 20 --steps 1"
    assert "is a copy" in refusal(f"{command} --val copy.csv")
    assert "too good" not in run(f"{command} --val b.csv")
    (note,) = capsys.readouterr().err.splitlines()
    assert note == "note: 100% of the validation prompts are trained on too, with other answers"


def test_a_table_is_not_held_in_memory():
    write("x.csv", "q,a\n" + f"{'word ' * 200},yes\n" * 10_000)  # 10 MB
    tracemalloc.start()
    count = sum(1 for _ in read_records(Path("x.csv"), "", ["q", "a"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 8 * 10**6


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


def test_long_records_take_a_few_times_their_text():
    write("x.jsonl", (json.dumps({"text": "abc " * 2500}) + "\n") * 1000)  # 10 MB
    assert peak_of_reading("x.jsonl", "{text}") < 5 * 10**7  # all their ids at once take twice that


def test_a_batch_is_about_as_wide_as_its_longest_whichever_host_asks():
    found = examples("\n".join("x" * n for n in [*range(1, 98), 261]), n_ctx=300)
    rows, widths = each_example_once(found, 0, 2), set()
    for first in range(0, 98, 2):
        X_bt, Y_bt = rows(np.arange(first, first + 2))
        longest = (Y_bt >= 0).sum(1).max()
        assert X_bt.shape[1] == min(w for w in (32, 48, 64, 96, 128, 262) if w >= longest)
        assert ((Y_bt == 256).sum(1) == 1).all()
        np.testing.assert_equal(rows(np.array([first + 1])), (X_bt[1:], Y_bt[1:]))
        widths.add(X_bt.shape[1])
    assert len(widths) > 3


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
    assert "(0 of 2 examples; 6 targets;" in output and "1 were too long" in output
    assert "1 of the 3 examples in x.csv are too long" in capsys.readouterr().err
    rows = [
        row.split("\t") for row in run("eval m x.csv --template {q}{a} --per-token").splitlines()
    ]
    assert [row[:4] for row in rows[2:4]] == [
        ["1", "3", "256", "<|endoftext|>"],
        ["3", "1", "98", "b"],
    ]
    assert [float(row[-1]) for row in rows[1:]] == pytest.approx(np.array(expected), abs=1e-4)
