"""The end of docs/llama.md, against transformers."""

import importlib
import json
import random
import sys
import unicodedata
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from processes import PLAYS, ROOT, finish, start
from test_docs import assert_shows, blocks, copy_product, run_shell
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

import jax_transformer as jt
from gpt2_extras.model import hub
from gpt2_extras.model.vocabulary import tokenizer_files
from gpt2_extras.system.files import write_files

PAGE, NAME = "docs/llama.md", "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = "n_vocab=49152, n_ctx=1024, n_layer=30, n_embd=576"


def smol_folder():
    try:
        with hub.opened(NAME, any_kind=True) as folder:
            return folder
    except jt.UserError as error:
        pytest.skip(f"SmolLM2 cannot be had, so only a tiny random Llama is compared: {error}")


@pytest.fixture
def llama(monkeypatch):
    copy_product("gpt2_extras", "docs")
    Path("llama.py").write_text(finish(start("docs/apply.py llama.md"))[0])
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "llama", raising=False)
    return importlib.import_module("llama")


def assert_same_model(llama, folder):
    with warnings.catch_warnings(action="error", category=UserWarning):
        config, W, tokenizer = llama.load_model("runs/smol")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = tokenizer.encode(PLAYS[5000:5600])
    found = jax.jit(lambda W: llama.activations(config, W, np.array([ids]))["logits"])(W)
    with torch.no_grad():
        np.testing.assert_allclose(found, theirs(torch.tensor([ids])).logits, atol=1e-3)
    greedy = theirs.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :]
    assert (
        list(llama.generate(config, W, ids, tokens=len(greedy), temperature=0)) == greedy.tolist()
    )


def test_smollm2_answers_as_the_page_says_and_as_in_transformers(llama):
    folder = smol_folder()
    (block,) = blocks(PAGE, "python")
    assert (ROOT / "docs/smol.py").read_text().endswith(f'"""\n\n{block}')
    assert blocks(PAGE, "sh")[1] in (ROOT / "README.md").read_text()
    assert_shows(run_shell(blocks(PAGE, "sh")[1]), blocks(PAGE, "text")[-1])
    assert_same_model(llama, folder)


def test_a_tiny_random_llama_is_the_same_and_is_scored_and_fine_tuned(llama):
    torch.manual_seed(0)
    sizes = dict(vocab_size=257, hidden_size=72, intermediate_size=192, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=9, num_key_value_heads=3, initializer_range=0.2)
    config = LlamaConfig(**sizes, rope_theta=1e5, rms_norm_eps=1e-5, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained("tiny")
    write_files(Path("tiny"), tokenizer_files(jt.Tokenizer(), 1024))
    script = blocks(PAGE, "python")[0].replace(NAME, "tiny")
    exec(script.replace(SHAPE, "n_vocab=257, n_ctx=1024, n_layer=2, n_embd=72"), {})
    assert_same_model(llama, "tiny")
    Path("my.txt").write_text(PLAYS[5000:9000])
    before, after = run_shell(blocks(PAGE, "sh")[2]).split("before fine-tuning")
    assert float(after.split("val_loss")[-1].split()[0]) < float(before.split()[1]) - 0.1


def test_smollm2s_ids_are_theirs_also_after_saving():
    folder, rng = smol_folder(), random.Random(0)
    known = [c for c in map(chr, range(0x3000)) if unicodedata.category(c) != "Cn"]
    pieces = [*"  \n\t019²½Ⅳ٣'sa.\x04\x1d", "   ", "'re", "<|im_end|>", "\U00040000"]
    texts = [PLAYS[:5000], "In  1969,   12 men\n\n 3.5%"]
    texts += ["".join(rng.choices(pieces, k=30) + rng.choices(known, k=9)) for _ in range(300)]
    ours, config = jt.load_tokenizer(NAME), jt.Config(n_vocab=49152, n_layer=1, n_embd=4)
    W = {path: np.zeros(shape) for path, shape in jt.variable_shapes(config).items()}
    jt.save_model("m", config, W, ours)
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = [original.encode(text).ids for text in texts]
    sent = jt.Tokenizer(*json.loads(json.dumps(ours.arguments())))  # as to another host
    # AutoTokenizer 5 takes the original for GPT-2's, and ignores its rule for digits.
    theirs = PreTrainedTokenizerFast.from_pretrained(folder), AutoTokenizer.from_pretrained("m")
    saved = Tokenizer.from_file("m/tokenizer.json")
    assert [saved.encode(text).ids for text in texts] == expected
    for other in ours, sent, jt.load_model("m")[2], *theirs:
        assert [other.encode(text) for text in texts] == expected, other
