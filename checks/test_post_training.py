"""The losses of docs/post-training.md, against PyTorch and against counting every outcome."""

import itertools
import re
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from processes import ROOT
from transformers import GPT2LMHeadModel

import jax_transformer as jt
from test_transformer import ONE_LAYER, close, mesh_of, random_variables, raw_gradients

PAGE = {"jax": jax, "jnp": jax.numpy, "np": np, "jt": jt, "penalty": 0, "tokenizer": jt.Tokenizer()}
exec(
    "".join(re.findall(r"(?m)^def .*\n(?: .*\n)+", (ROOT / "docs/post-training.md").read_text())),
    PAGE,
)


def test_dpo_is_pytorchs():
    W, rng = random_variables(ONE_LAYER), np.random.default_rng(0)
    jt.save_model("m", ONE_LAYER, W, jt.Tokenizer())
    model = GPT2LMHeadModel.from_pretrained("m")
    ids_2bt, reference_b = rng.integers(257, size=(2, 8, 11)), rng.normal(size=8)
    is_answer_2bt = np.arange(10) >= rng.integers(10, size=(2, 8, 1))

    def log_probability(i):
        ids = torch.tensor(ids_2bt[i])
        each = model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        return (each * torch.tensor(is_answer_2bt[i])).sum(1)

    margin = log_probability(0) - log_probability(1) - torch.tensor(reference_b)
    expected = -torch.nn.functional.logsigmoid(0.1 * margin).mean()
    expected.backward()
    X_2bt, Y_2bt = ids_2bt[..., :-1], np.where(is_answer_2bt, ids_2bt[..., 1:], -1)
    batch = X_2bt[0], Y_2bt[0], X_2bt[1], Y_2bt[1], reference_b
    how = ONE_LAYER, jt.Recipe(accumulate=2), mesh_of(4), PAGE["dpo"]
    shortcuts = jt.try_shortcuts(jt.init_state(W), batch, *how)
    assert shortcuts.cut and shortcuts.by_rows
    value, grads = raw_gradients(jt.init_state(W), batch, *how, shortcuts)
    close(value["loss"], expected.item())
    for path, weight in model.transformer.named_parameters():
        close(grads[path], weight.grad.numpy())


def test_only_an_answer_and_its_end_have_targets():
    X_t, Y_t = PAGE["padded"]("abc", "de")
    assert X_t.tolist() == [*b"abcde", 0, 0, 0] and Y_t.tolist() == [
        -1,
        -1,
        *b"de",
        256,
        -1,
        -1,
        -1,
    ]
    with pytest.raises(ValueError):
        PAGE["padded"]("abc", "too long")


def test_reinforce_climbs_the_expected_reward():
    """Groups of 2 texts of 2 tokens. A mean over tokens and the group's own mean each halve it."""
    config = replace(ONE_LAYER, n_vocab=3)
    W, Y_bt = random_variables(config), np.array(list(itertools.product(range(3), repeat=2)))
    X_bt, reward_b = np.c_[[0] * 9, Y_bt[:, :1]], np.random.default_rng(0).random(9)

    def chances(W):
        P_btv = jax.nn.softmax(jt.transformer(jt.Context(config, W), X_bt))
        return jax.numpy.take_along_axis(P_btv, Y_bt[..., None], -1).prod((1, 2))

    chance_b, expected = np.asarray(chances(W)), jax.tree.map(np.zeros_like, W)
    for group in map(np.array, itertools.product(range(9), repeat=2)):
        rewards = reward_b[group]
        batch = X_bt[group], Y_bt[group], rewards, rewards - rewards.mean(), np.zeros((2, 2, 3))
        how = config, jt.Recipe(), mesh_of(2), PAGE["reinforce"]
        for path, G in raw_gradients(jt.init_state(W), batch, *how)[1].items():
            expected[path] += chance_b[group].prod() * np.asarray(G)
    slope = jax.grad(lambda W: chances(W) @ reward_b)(W)
    assert max(abs(G).max() for G in slope.values()) > 0.01
    jax.tree.map(lambda E, G: close(-4 * E, G, atol=1e-6), expected, slope)
