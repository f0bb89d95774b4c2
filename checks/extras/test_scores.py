"""`eval --stride` and `eval --per-token`."""

import codecs
import csv
import io

import jax
import numpy as np
import pytest
from support import PLAYS, refusal, run, with_merges, write

import jax_transformer as jt
from gpt2_extras.commands.evaluate import _cell
from test_transformer import TINY


@pytest.mark.parametrize("stride, length", [(1, 40), (5, 40), (5, 3), (0, 2 * TINY.n_ctx + 1)])
def test_each_target_is_scored_once_in_the_first_window_that_has_it(model, stride, length):
    write("short.txt", text := PLAYS[5000 : 5000 + length])
    ids, expected = list(text.encode()), {}
    for start in range(0, length - 1, stride or TINY.n_ctx):
        window = (ids[start:] + [0] * TINY.n_ctx)[: TINY.n_ctx]
        log_p_tv = np.array(jax.nn.log_softmax(jt.activations(TINY, model, [window])["logits"][0]))
        for t, target in enumerate(ids[start + 1 : start + 1 + TINY.n_ctx]):
            expected.setdefault(start + 1 + t, -log_p_tv[t, target])
    table = run(f"eval m short.txt --stride {stride} --per-token")
    rows = list(csv.DictReader(io.StringIO(table), delimiter="\t"))
    assert [(int(row["position"]), int(row["id"])) for row in rows] == list(enumerate(ids))[1:]
    assert [float(row["nats"]) for row in rows] == pytest.approx(list(expected.values()), abs=1e-4)
    loss = float(run(f"eval m short.txt --stride {stride}").split()[1])
    assert loss == pytest.approx(np.mean(list(expected.values())), abs=1e-4)


def test_a_stride_that_would_skip_tokens_is_refused(model):
    assert "at most the context" in refusal(f"eval m text.txt --stride {TINY.n_ctx + 1}")
    assert "drop --stride" in refusal("eval m text.txt --stride 2 --template {line}")


def test_a_token_stays_one_cell_is_no_formula_and_can_be_read_back():
    tokens = [with_merges().to_bytes([i]) for i in range(257)]
    tokens += [text.encode() for text in (" =1", '"=', "\n\n", " é", "\u2028", "＝", "\\n", "a-b")]
    cells = list(map(_cell, tokens))
    assert [codecs.escape_decode(cell.encode())[0] for cell in cells] == tokens
    assert all(cell.isprintable() and '"' not in cell for cell in cells)
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@＝"))]
    assert cells[-5:] == [" é", r"\xe2\x80\xa8", r"\xef\xbc\x9d", r"\\n", "a-b"]
