"""The product against transformers and PyTorch, in both directions. Downloads GPT-2 once."""

import json
import random
import sys
import unicodedata
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from processes import PLAYS, PRODUCT, TINY, finish, start
from test_docs import assert_shows, blocks, copy_product, run_shell
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import jax_transformer as jt
import tpu_utils
from gpt2_extras.model import hub

TURING = "Alan Turing theorized that computers would one day become"


def folder_of(name):
    with hub.opened(name) as folder:
        return folder


def logits_of(config, variables, ids):
    forward = jax.jit(lambda W, X_bt: jt.transformer(jt.VariableContext(config, W), X_bt))
    return forward(variables, np.array([ids]))[0]


def their_logits(model, ids):
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize("name", ["gpt2", "distilbert/distilgpt2"])
def test_released_weights_give_the_same_logits_and_greedy_text(name):
    config, variables, tokenizer = jt.load_model(name)
    theirs = AutoModelForCausalLM.from_pretrained(folder_of(name))
    ids = tokenizer.encode(PLAYS[5000:6200])
    assert len(ids) > 256
    ours, single = logits_of(config, variables, ids), their_logits(theirs, ids)
    assert np.abs(ours - single)[:64].max() < 1e-3
    # A few positions in a long text magnify float32's rounding past 1e-3, in PyTorch as well.
    # There, float64 is the judge, and our error must be of the size of PyTorch's.
    exact = their_logits(theirs.double(), ids)
    assert np.abs(ours - exact).max() < max(1e-3, 3 * np.abs(single - exact).max())
    assert np.quantile(np.abs(ours - exact).max(-1), 0.9) < 1e-3
    expected = theirs.float().generate(torch.tensor([ids[:20]]), max_new_tokens=30, do_sample=False)
    found = jt.generate(config, variables, ids[:20], tokens=30, temperature=0)
    assert list(found) == expected[0, 20:].tolist()


def test_activations_equal_their_attentions_and_hidden_states():
    config, variables, tokenizer = jt.load_model(name := "distilbert/distilgpt2")
    ids = tokenizer.encode(PLAYS[5000:6200])
    found = jt.activations(config, variables, [ids])
    model = AutoModelForCausalLM.from_pretrained(folder_of(name), attn_implementation="eager")
    with torch.no_grad():
        theirs = model.eval()(
            torch.tensor([ids]), output_attentions=True, output_hidden_states=True
        )
    streams = ["embedding", *(f"h.{i}.residual" for i in range(5))]  # their last has ln_f applied
    for path, expected in zip(streams, theirs.hidden_states[:-1], strict=True):
        np.testing.assert_allclose(found[path], expected, rtol=1e-3, atol=1e-3)
    assert len(theirs.attentions) == 6
    for i, expected in enumerate(theirs.attentions):
        np.testing.assert_allclose(found[f"h.{i}.attn.probabilities"], expected, atol=1e-4)


@pytest.mark.parametrize("top_k", [0, 1, 40])
@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.9, 1.0])
def test_the_candidates_are_those_of_their_filters(top_k, top_p):
    for logits in 3 * np.random.default_rng(0).standard_normal((20, 1000)):
        scores = TopKLogitsWarper(top_k or 1000)(None, torch.tensor(logits[None]))
        kept = TopPLogitsWarper(top_p)(None, scores)[0].isfinite().numpy()
        assert sorted(jt.candidates(logits, top_k, top_p)) == np.flatnonzero(kept).tolist()


def their_surprises(model, ids):
    log_p = torch.tensor(their_logits(model, ids[:-1])).log_softmax(-1)
    return -log_p[range(len(ids) - 1), ids[1:]].numpy()


def test_a_stride_and_the_rows_for_each_token_equal_theirs():
    folder = folder_of(name := "distilbert/distilgpt2")
    ids = AutoTokenizer.from_pretrained(folder).encode(Path("text.txt").read_text())[:1400]
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    first, second = their_surprises(theirs, ids[:1025]), their_surprises(theirs, ids[600:])
    expected = [*first, *second[1024 - 600 :]]
    flags = "--stride 600 --eval-tokens 1400 --per-token"
    table, summary = finish(start(PRODUCT, f"eval {name} text.txt {flags}"))
    rows = [line.split("\t") for line in table.splitlines()[1:]]
    assert [int(row[1]) for row in rows] == ids[1:]
    np.testing.assert_allclose([float(row[-1]) for row in rows], expected, atol=2e-3)
    assert float(summary.split("loss ")[1].split()[0]) == pytest.approx(np.mean(expected), abs=1e-4)


def test_the_code_for_the_published_results_on_small_texts():
    copy_product("gpt2_extras")
    folder, page = folder_of("gpt2"), "docs/scores.md"
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    encode = AutoTokenizer.from_pretrained(folder).encode
    join_lines, lambada = blocks(page, "python")

    Path("wiki.test.raw").write_text(" \n = Owls = \n \n Owls hunt at night . \n")
    finish(start("-c", [join_lines]))
    nats = their_surprises(theirs, encode("\n\n = Owls = \n\n\n\n\n Owls hunt at night . \n"))
    assert float(run_shell(*blocks(page, "sh")).split()[1]) == pytest.approx(nats.mean(), abs=1e-3)

    cases = [("He lives in the United States of", " America"), ("Her cat is named", " Zyxglorp")]
    lines = [json.dumps({"text": passage + word}) + "\n" for passage, word in cases]
    Path("lambada_test.jsonl").write_text("".join(lines))
    nats = [their_surprises(theirs, encode(p + w))[-len(encode(w)) :].sum() for p, w in cases]
    right, *_, perplexity = finish(start("-c", [lambada]))[0].split()
    assert right == "50.00%" and float(perplexity) == pytest.approx(np.exp(np.mean(nats)), rel=1e-3)

    Path("cat.txt").write_text("The cat sat on the mat.")
    command, shown = blocks(page, "console")[0].split("$ ")[-1].split("\n", 1)
    assert_shows(run_shell(command), shown)


def test_the_readmes_prompt():
    output, _ = finish(start(PRODUCT, "sample gpt2 --temperature 0 --tokens 8 --prompt", [TURING]))
    assert output == TURING + " the most powerful machines on the planet."


def test_token_ids_equal_the_reference_on_any_text():
    ours, theirs = jt.load_tokenizer("gpt2"), AutoTokenizer.from_pretrained(folder_of("gpt2"))
    rng = random.Random(0)
    known = [
        chr(i)
        for i in range(sys.maxunicode)
        if unicodedata.category(chr(i)) not in ("Cn", "Co", "Cs")
    ]
    tricky = [*" \n\t\r\x0b\x0c\x1c\x1f\x85\xa0\u2028\u3000\ufeff\0²½Ⅳ一_'’-]^\\1aé", "  ", "\n\n"]
    tricky += ["'s", "'ll", "'RE", " the", "<|endoftext|>", "<|endoftext", "e\u0301", "👩‍👩‍👧"]
    pools = [known, known[:3000], tricky, tricky]
    texts = [
        "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(40)))
        for _ in range(4000)
    ]
    texts += [
        "".join(f"{c}'s a{c}1 " for c in known[i : i + 2000]) for i in range(0, len(known), 2000)
    ]
    texts += [PLAYS, "a" * 100_001, "".join(rng.choices("etaoinshr", k=100_000)), " " * 100_000]
    for text in texts:
        assert (ids := ours.encode(text)) == theirs(text)["input_ids"]
        assert ours.decode(ids) == text


def small_model(**options):
    torch.manual_seed(0)
    shape = dict(vocab_size=257, n_positions=16, n_embd=32, n_head=4, n_layer=2)
    plain = dict(
        attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=256, eos_token_id=256
    )
    model = GPT2LMHeadModel(GPT2Config(**shape | plain | options))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_fine_tune_with_added_tokens_goes_in_and_out_again(dtype):
    tokenizer = AutoTokenizer.from_pretrained(folder_of("gpt2"))
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "<end>"})
    tokenizer.add_tokens(["thou art", "é!"])
    tokenizer.save_pretrained("theirs")
    model = small_model(vocab_size=len(tokenizer)).to(dtype)
    saved = model.transformer if dtype == torch.float16 else model  # without and with the prefix
    saved.save_pretrained("theirs", max_shard_size="1MB" if dtype == torch.bfloat16 else "1GB")
    config, variables, ours = jt.load_model("theirs")
    text = "O thou art [PAD]<end> café!<|endoftext|>"
    ids = tokenizer(text)["input_ids"]
    assert (
        ours.encode(text) == ids and ours.end == tokenizer.eos_token_id and ours.decode(ids) == text
    )
    np.testing.assert_allclose(
        logits_of(config, variables, ids), their_logits(model.float(), ids), atol=1e-4
    )
    jt.save_model("ours", config, variables, ours)
    assert AutoTokenizer.from_pretrained("ours")(text)["input_ids"] == ids
    assert jt.load_tokenizer("ours").encode(text) == ids


@pytest.mark.parametrize("kind", ["own tokens", "only an end token"])
def test_transformers_sees_the_same_special_tokens_after_a_save(kind):
    before = AutoTokenizer.from_pretrained(folder_of("gpt2"))
    if kind == "own tokens":
        before.add_special_tokens({"bos_token": "<|start|>", "pad_token": "<|pad|>"})
        before.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    else:
        before = PreTrainedTokenizerFast(tokenizer_object=before._tokenizer, eos_token="</s>")
    before.save_pretrained("theirs")
    small_model(vocab_size=len(before)).save_pretrained("theirs")
    jt.save_model("ours", *jt.load_model("theirs"))
    after = AutoTokenizer.from_pretrained("ours")
    assert after.special_tokens_map == before.special_tokens_map
    assert sorted(after.all_special_ids) == sorted(before.all_special_ids)
    assert len(after) == len(before)
    after.add_special_tokens({"pad_token": "[PAD]"})  # and no row for it, as people do
    after.save_pretrained("ours")
    assert jt.load_model("ours")[2].encode("To be") == before.encode("To be")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"normalizer": {"type": "NFC"}}, "normalizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "byte-level"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
    ],
)
def test_another_kind_of_tokenizer_is_refused(change, cause):
    Path("tokenizer.json").write_text(
        json.dumps(json.loads((folder_of("gpt2") / "tokenizer.json").read_bytes()) | change)
    )
    with pytest.raises(jt.UserError, match=cause):
        jt.load_tokenizer(".")


@pytest.mark.parametrize("kind", ["bytes", "token file"])
def test_a_run_opens_in_transformers(kind):
    np.array(jt.load_tokenizer("gpt2").encode(PLAYS[:9000]), "<u2").tofile("text.bin")
    flags = TINY if kind == "bytes" else TINY.replace(".txt", ".bin")
    output, _ = finish(start(PRODUCT, flags, "--steps 3 --dropout 0.1 --eval-tokens 9 --out run"))
    assert ("the ids of gpt2" in output) == (kind == "token file")
    model, report = AutoModelForCausalLM.from_pretrained("run", output_loading_info=True)
    assert not any(report.values())
    config, variables, tokenizer = jt.load_model("run")
    ids = AutoTokenizer.from_pretrained("run")("Oh 你\n<|endoftext|> so")["input_ids"]
    assert ids == tokenizer.encode("Oh 你\n<|endoftext|> so")
    np.testing.assert_allclose(
        logits_of(config, variables, ids), their_logits(model, ids), atol=1e-4
    )


def test_gradients_and_adamw_steps_equal_pytorchs():
    model, mesh = small_model(), tpu_utils.make_mesh()
    named = dict(model.transformer.named_parameters())
    state = jt.init_state({path: p.detach().numpy().copy() for path, p in named.items()})
    config = jt.Config(n_ctx=16, n_embd=32, n_head=4, n_layer=2)
    recipe = jt.Recipe(steps=5, warmup=2, lr=0.01, weight_decay=0.3)
    groups = [
        {"params": [p for p in named.values() if p.ndim == n], "weight_decay": decay}
        for n, decay in [(1, 0.0), (2, 0.3)]
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    gradients = jax.jit(partial(jt.loss_and_gradients, config=config, recipe=recipe, mesh=mesh))
    for lr in 0.005, 0.01, 0.01, 0.008, 0.004:
        ids = torch.randint(257, (8, 17))
        batch = ids[:, :-1].numpy(), ids[:, 1:].numpy()
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(
            model(ids[:, :-1]).logits.transpose(1, 2), ids[:, 1:]
        )
        value.backward()
        for path, gradient in gradients(state, batch)[1].items():
            np.testing.assert_allclose(gradient, named[path].grad, atol=1e-5)
        norm = torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        state, metrics = jt.train_step(state, batch, config, recipe, mesh)
        np.testing.assert_allclose(
            [metrics["loss"], metrics["grad_norm"]], [value.item(), norm], rtol=1e-4
        )
    for path, W in state.variables.items():
        # The keys' bias has no effect, so its gradient is rounding error, which Adam magnifies.
        real = np.r_[:32, 64:96] if path.endswith("c_attn.bias") else slice(None)
        np.testing.assert_allclose(W[real], named[path].detach().numpy()[real], atol=2e-4)
