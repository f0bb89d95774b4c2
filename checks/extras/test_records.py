"""Records as people hold them."""

import csv
import gzip
import io
import json
import random
import re
from pathlib import Path

import pytest
from support import refusal, write

from gpt2_extras.text.records import read_records

RECORDS = [["a, b; c", 'say "hi"'], ["two\nlines", "{q} \\n"], ["é", "1.50"], ["none", ""]]
CLEAN = 'q,a\n"a, b; c","say ""hi"""\n"two\nlines",{q} \\n\né,1.50\nnone,\n'
SPREADSHEET = (
    '\ufeff\r\n;;\r\nid;a;q ;\r\n1;"say ""hi""";"a, b; c";\r\n;;;\r\n'
    '2;{q} \\n;"two\r\nlines";\r\n\r\n3;1.50;é;\r\n4;;none'
)
OBJECTS = [{"a": a, "q": q, "more": [None]} for q, a in RECORDS]


def records(name, names, spare=""):
    return [values for _, values in read_records(Path(name), "", names.split(), spare)]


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
    assert records(name, "q a") == RECORDS


def test_a_texts_lines_are_its_records_however_long():
    write("x.txt", "one\r\n\n \n two\u2028\x0c \n" + "long " * 200_000)
    found = records("x.txt", "line")
    assert found == [["one"], [" two\u2028\x0c "], ["long " * 200_000]]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.jsonl", '{"q":1,"a":2}\n\n{"q":1,"b":2}', "line 3 has no field 'a'; .* 'q', 'b'"),
        ("x.jsonl", '{"q":1,"a":2}\n{"q":1,\n{"q":1,"a":2}', "line 2 is not valid JSON"),
        ("x.jsonl", '{"q":1,"a":2}{"q":1,"a":2}', "line 1 is not valid JSON"),
        ("x.jsonl", '{"q":[{"by":"a","value":"Hi"}]}', "a list in 'q': join its items[^{]*$"),
        ("x.jsonl", '{"q":{"by":"a","value":"Hi"}}', r"as in \{q\[value\]\}"),
        ("x.json", '{"q":{"0":"a","1":"b"},"a":{}}', r'^[^{]*orient="records"[^{]*$'),
        ("x.json", '{\n"data":[\n{"q":1,"a":2},\n{"q":1}]}', "line 4 has no field 'a'"),
        ("x.json", '{\n"data":[\n{"q":1,"a":2},\n{"q"}]}', "line 4 is not valid JSON"),
        ("x.json", '{\n"train":[{"q":1}],\n"test":[{"q":1}]}', "places, 'train', 'test'"),
        ("x.tsv", 'q\ta\n1\t"2\n3\t4\t5', "line 3 has more cells"),
        ("x.tsv", "ham\tHi\n", r"no header, columns are \{0\}"),
        ("x.jsonl", '{"q":[],"a":1}', "line 1 has a list in 'q'"),
        ("x.jsonl", r'{"q":"\ud83d","a":1}', "line 1 has half of a character"),
        ("x.json", '[\n{"q":1,"a":2},\n\n{"q":\n1}\n]', "line 4 has no field 'a'"),
        ("x.json", '[{"q":1,"a":2},\n7]', "line 2 has no field 'q'"),
        ("x.json", '[{"q":1,"a":2}', "line 1 is not valid JSON"),
        ("x.json", '[{"q":1,"a":2}]\n[]', "line 1 has no field"),
        ("x.json", "[" * 10**5, "nested too deeply"),
        ("x.json", "[]", "holds no records"),
        ("x.csv", "q;answer\n1;2", "line 1 has no field 'a'; its fields are 'q', 'answer'"),
        ("x.csv", 'q,a\n"1\n1",2\n3\n', "line 4 has fewer cells"),
        ("x.csv", "q,a,\n1,2,3\n", "line 2 has more cells than the header, 'q', 'a'"),
        ("x.csv", 'q,a\n1,2\n1,"2\n3,4\n', "line 3 is a broken row"),
        ("x.csv", "q,a,a\n1,2,3", "two columns 'a'"),
        ("x.csv", "q,a\n1," + "2" * 10**6, "1 of the 1 examples .* too long .* 1,000,001"),
        ("x.txt", "q,a\n1,2", "no field but {line}.*csv"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_refused_with_its_line(model, name, content, message):
    write(name, content)
    assert re.search(message, refusal(f"eval m {name} --template {{q}}{{a}}"))


MESSAGES = [["ham", '"See you at six'], ["spam", "Win, a, prize"], ["ham", 'He is 6 feet 2"']]
GERMAN = [["Lieber Hans,"], ["Hallo, Welt"]]
TURNS = {"turns": [{"by": "a", "value": "Hi"}, {"by": "b", "value": "Hello"}]}
PAIRS = [{"q": "1", "a": "2"}, {"q": "3", "a": "4"}]


POEMS = {"title": "All", "poems": [{"title": "One", "text": "a"}, {"title": "Two", "text": "b"}]}
CHAT = {"people": [{"name": "Ada"}], "messages": PAIRS}
SMS = [*MESSAGES, ["ham", '"Soon" she said']]


@pytest.mark.parametrize(
    "name, content, names, expected",
    [
        ("x.tsv", "q\ta\n" + "\n".join(map("\t".join, SMS)), "q a", SMS),
        ("messages", "\r\n".join(map("\t".join, SMS)), "0 1", SMS),
        ("x.tsv", 'q\ta\n1\t"say ""hi"""\n2\t"a, b"', "a", [['say "hi"'], ["a, b"]]),
        ("x.tsv", 'sep=\t\nq\ta\n1\t"Hi"', "a", [["Hi"]]),
        ("x.tsv", '"1"\t"Hi"\n"2"\t"Bye"', "1", [["Hi"], ["Bye"]]),
        ("x.tsv", 'q\ta\n1\t"a\nb\n\tc"', "a", [["a\nb\n\tc"]]),
        ("x.tsv", "ham\tGo, now, or; not\n", "1 0", [["Go, now, or; not", "ham"]]),
        ("x.csv", "\ufeff1;2;3\n\n4;5;6\n", "0 2", [["1", "3"], ["4", "6"]]),
        ("x.csv", "def f():,    return 1\n", "1", [["    return 1"]]),
        ("x.csv", ",0,1\n0,a,b\n", "0 1", [["a", "b"]]),  # as pandas writes it
        ("x.csv", "name;2020\nAda;7\n", "2020", [["7"]]),
        ("x.csv", "1,0\n2,3\n", "0 1", [["1", "0"], ["2", "3"]]),
        ("x.csv", ';,","\na,b', "0 1", [[";", ","], ["a", "b"]]),
        ("x.csv", '"\nfirst",a\nb,c', "0 1", [["\nfirst", "a"], ["b", "c"]]),
        ("x.csv", "sep=,\nx = 1;,ok\n", "0 1", [["x = 1;", "ok"]]),
        ("x.csv", "hi, big, world;x\nbye;y", "0 1", [["hi, big, world", "x"], ["bye", "y"]]),
        ("x.tsv", "1\tHi\n0\tBye\n", "1", [["Hi"], ["Bye"]]),
        ("x.tsv", "ham\tCount 0,1,2\nham\tBye", "1", [["Count 0,1,2"], ["Bye"]]),
        ("x.csv", "sep=;\n\nHi, you;ham\n", "0 1", [["Hi, you", "ham"]]),
        ("x.csv", 'q,a,"Notes, if any"\ndef f():,    return 1,', "a", [["    return 1"]]),
        ("x.csv", "Question,A,a\n1,2,3", "question a", [["1", "3"]]),
        ("x.csv", "text\nLieber Hans,\nHallo, Welt", "text", GERMAN),
        ("x.csv", 'text\n"Hallo, Welt"\n"a ""b"""', "text", [["Hallo, Welt"], ['a "b"']]),
        ("x.csv", 'text\n"Soon" she said', "text", [['"Soon" she said']]),
        ("x.jsonl", json.dumps(TURNS), "turns[0][value] turns[-1][by]", [["Hi", "b"]]),
        ("x.jsonl", '{"a[0]": 1, "a": [2]}', "a[0]", [["1"]]),
        ("x.jsonl", '{"Q": 1}\n{"Q": 2}', "q", [["1"], ["2"]]),
        ("x.jsonl", '{"q": null, "a": NaN, "b": "NaN"}', "q[0] a b", [["", "", "NaN"]]),
        ("x.jsonl", '["a", "b"]\n["c", "d"]', "0 1", [["a", "b"], ["c", "d"]]),
        ("x.jsonl", '["a", "b"]\n', "0 1", [["a", "b"]]),
        ("x.json", '[["a", "b"], ["c", "d"]]', "0 1", [["a", "b"], ["c", "d"]]),
        ("x.json", '["a", "b"]', "line", [["a"], ["b"]]),
        ("x.json", json.dumps({"version": 2, "data": PAIRS}, indent=2), "a", [["2"], ["4"]]),
        ("x.json", json.dumps({"v": {"data": [1]}, "data": PAIRS}), "a", [["2"], ["4"]]),
        ("x.json", json.dumps(POEMS), "title text", [["One", "a"], ["Two", "b"]]),
        ("x.json", json.dumps(CHAT), "q", [["1"], ["3"]]),
        ("x.json", json.dumps(CHAT, indent=1), "q", [["1"], ["3"]]),
    ],
)  # fmt: skip
def test_where_one_reading_fits_it_is_taken_without_a_word(name, content, names, expected, capsys):
    write(name, content)
    assert records(name, names) == expected and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "name, content, names, remedy",
    [
        ("x.csv", "I came; I saw,pos\nno; never,neg", "0 1", "sep=, or sep=;"),
        ("x.csv", "good film;4,5\nbad film;1,5", "1", "sep=, or sep=;"),
        ("x.csv", "Hi, you\nBye, now", "0", "sep=, first; to take whole lines"),
        ("x.tsv", 'py\t"def f():\n\treturn 1"\n', "0 1", "sep= and a tab"),
        ("x.tsv", "\n".join(map("\t".join, MESSAGES)), "0 1", "JSON lines"),
        ("x.tsv", 'q\ta\n1\t"Hi"', "a", "JSON lines"),
        ("x.csv", "0,1\na,b\n", "0 1", "line 1 .* delete it"),
        ("x.csv", "0\n1\n2", "0", "line 1 .* delete it"),
        ("x.json", json.dumps(POEMS), "title", "'the outer object', 'poems'"),
        ("x.csv", "Text,TEXT\na,b", "text", "two columns"),
    ],
)
def test_where_two_readings_fit_the_file_is_refused_with_a_way_out(name, content, names, remedy):
    write(name, content)
    with pytest.raises(ValueError, match=f"{name}.*{remedy}"):
        records(name, names)


@pytest.mark.parametrize("content", ["ham\tHi, you\nspam\tWin", "\tHi, you\n\tWin", "Hi, you\nWin"])
def test_a_table_may_lack_the_answers_column(content):
    write("x.tsv", content)
    assert records("x.tsv", "1", spare="0") == [["Hi, you"], ["Win"]]


def test_a_line_of_a_text_is_the_one_field_of_a_prompt():
    write("x.txt", "Why?\nHow?\n")
    assert records("x.txt", "question", spare="answer") == [["Why?"], ["How?"]]


@pytest.mark.parametrize(
    "content, names, spare, expected",
    [
        ("Hello, how are you\nWin now", "0", "1", [["Hello, how are you"], ["Win now"]]),
        ("Hello, how are you\nWin now", "1", "0", [["Hello, how are you"], ["Win now"]]),
        ("0,1,1\n1,1,2", "0 1", "2", [["0", "1"], ["1", "1"]]),
        ("w0,m0\nw1,m1\nw2,m2\n", "0", "1", [["w0"], ["w1"], ["w2"]]),
        ("w0\nw1\nw2\n", "0", "1", [["w0"], ["w1"], ["w2"]]),
        ('"1,000 men"\nWin\n', "0", "1", [["1,000 men"], ["Win"]]),
    ],
)
def test_each_prompt_is_read_whole(content, names, spare, expected):
    write("x.csv", content)
    assert records("x.csv", names, spare) == expected


@pytest.mark.parametrize(
    "content",
    ["w0,m0\nw1\nw2,m2", "w0,m0\nw1,m1,x\nw2,m2", "w0,m0\nw1", "w0, m0\nw1\nw2, m2"],
)
def test_a_ragged_row_does_not_put_the_answers_into_the_prompts(content):
    write("x.csv", content)
    with pytest.raises(ValueError, match="x.csv line 2 has"):
        records("x.csv", "0", spare="1")


@pytest.mark.parametrize("name", ["x.json", "x.jsonl"])
@pytest.mark.parametrize("field, spare", [("0", "1"), ("question", "answer")])
def test_a_list_of_texts_is_a_list_of_prompts(name, field, spare):
    write(name, '["w1", "w2", "w3"]')
    assert records(name, field, spare) == [["w1"], ["w2"], ["w3"]]


def test_any_table_that_csv_writes_is_read_back_or_refused():
    rng, refused = random.Random(0), 0
    pieces = [*"aaabbb01é  ,,;|\t\n\"'", ", ", "word", "4,5"]
    for _ in range(3000):
        width, has_header = rng.randint(1, 4), rng.random() < 0.5
        alphabet = rng.sample(pieces, rng.randint(1, 8))
        rows = [
            [
                rng.choice('ab01;,"\n') + "x" + "".join(rng.choices(alphabet, k=rng.randint(0, 4)))
                for _ in range(width)
            ]
            for _ in range(rng.randint(1, 6))
        ]
        names = [f"c{i}" if has_header else str(i) for i in range(width)]
        separator, text = rng.choice(",;\t|"), io.StringIO()
        how = dict(
            lineterminator=rng.choice(["\n", "\r\n"]), quoting=rng.choice([0, 0, csv.QUOTE_ALL])
        )
        csv.writer(text, delimiter=separator, **how).writerows([names] * has_header + rows)
        name = rng.choice(["x.csv", "x.tsv"]) if separator == "\t" else "x.csv"
        write(name, text.getvalue())
        try:
            found = records(name, " ".join(names))
        except ValueError as error:
            assert "two ways" in str(error), text.getvalue()
            found, refused = rows, refused + 1
        assert found == rows, text.getvalue()
    assert refused < 400


@pytest.mark.parametrize("name, content", [("x.csv", CLEAN), ("x.jsonl", json.dumps(OBJECTS))])
def test_gzip_is_read_and_a_cut_one_is_refused(name, content, model):
    packed = gzip.compress(content.encode("utf-16"))
    write(f"{name}.gz", packed)
    assert records(f"{name}.gz", "q a") == RECORDS
    write(f"{name}.gz", packed[:-9])
    assert "damaged gzip" in refusal(f"eval m {name}.gz --template {{q}}{{a}}")


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.parquet", b"PAR1\x15\4", "Parquet.*read_parquet.* x.parquet$"),
        ("$x", b"ARROW1\0\0", r"Arrow.*read_feather.* '\$x'$"),
        ("x.arrow", b"\xff\xff\xff\xff\x10\1\0\0", "Arrow.*open_stream"),
        ("x.xlsx", b"PK\3\4", "Excel.*to_csv"),
        ("x.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("x.gz", gzip.compress(bytes(10**7)), "NULs"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_format_that_we_do_not_read_is_named(name, content, message, model):
    write(name, content)
    for flags in "", "--template {q}{a}":
        assert re.search(message, refusal(f"eval m {name} {flags}"))
