"""Probes for what these exercises must do, beyond giving the right numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from checker import programs
from checker.probes import Facts, Function, insist, jitted, plain
from jax import Array


def _does_not_grow(function: Function, few: Any, many: Any, things: str, tool: str) -> list[Any]:
    """The programs for two lists of arguments, which must be about as long."""
    both = [programs.program(function, *args) for args in (few, many)]
    short, long = map(programs.length, both)
    insist(
        long < short + 5,
        f"The numbers are right, but with more {things} its program grows from {short} "
        f"operations to {long}. A loop in Python, or a scan with `unroll`, leaves a copy for each "
        f"turn, and all are compiled. Put {tool} in the place of every such loop.",
    )
    return both


def _twice(tree: Any) -> Any:
    return jax.tree.map(lambda A: np.concatenate([A, A]), tree)


def all_at_once(function: Function, loss_fn: Function, W: Any, *batch: Any) -> None:
    few, many = (
        [loss_fn, W, *rows] for rows in (_twice(_twice(batch)), _twice(_twice(_twice(batch))))
    )
    small, large = _does_not_grow(function, few, many, "rows", "jax.vmap")
    insist(
        not programs.equations(large, "scan", "while"),
        "The numbers are right, but it takes the rows one after another, as scan and lax.map do. "
        "They do not depend on each other, so jax.vmap can take them all at once.",
    )
    insist(
        programs.largest(large) <= 2 * programs.largest(small),
        "The numbers are right, but twice the rows need four times the memory: for each row, it "
        "goes back through the whole batch. Let the function that vmap gets see only one row.",
    )


def part_by_part(function: Function, loss_fn: Function, W: Any, *batch: Any) -> None:
    few, many = [loss_fn, W, *batch], [loss_fn, W, *_twice(batch)]
    small, large = _does_not_grow(function, few, many, "parts", "jax.lax.scan")
    insist(
        programs.equations(large, "scan", "while"),
        "The numbers are right, but it takes all parts at once, so all their activations are in "
        "memory together. Take one at a time, with jax.lax.scan.",
    )
    insist(
        programs.largest(large) <= programs.largest(small),
        "The numbers are right, but it makes an array with an axis for the parts, so its memory "
        "grows with their number. That happens to a scan's outputs, and under jax.grad to each "
        "turn's activations. Add each part's gradient to the carry as soon as it is made.",
    )


def layer_by_layer(function: Function, config: Any, stacked: Any, X_btd: Any) -> None:
    deeper = type(config)(**vars(config) | {"n_layer": 2 * config.n_layer})
    few, many = [config, stacked, X_btd], [deeper, _twice(stacked), X_btd]
    _does_not_grow(function, few, many, "layers", "jax.lax.scan")


def gradients(norm: Function, *args: Any) -> Facts:
    def both_ways(*args: Array) -> Facts:
        Y_btd, back = jax.vjp(norm, *args)
        dY_btd = jnp.cos(jnp.arange(Y_btd.size)).reshape(Y_btd.shape)
        names = "the result of the forward rule", "dX", "dgain", "dbias"
        return Facts(zip(names, (Y_btd, *back(dY_btd)), strict=True))

    return plain(both_ways, *args)


def numbers_kept(norm: Function, *args: Any) -> int:
    """For the backward pass. The function that jax.vjp returns is a tree of them."""
    kept = jax.eval_shape(lambda *args: jax.tree.leaves(jax.vjp(norm, *args)[1]), *args)
    return sum(A.size for A in kept)


def lean(norm: Function, X_btd: Any, *more: Any) -> None:
    count = numbers_kept(norm, X_btd, *more) // X_btd.size
    insist(
        programs.equations(programs.program(norm, X_btd, *more), "custom_vjp"),
        "The numbers are right, but the backward pass is JAX's own. Put @jax.custom_vjp above the "
        "function, and give it your two rules.",
    )
    insist(
        count <= 1,
        f"The numbers are right, but it keeps {count} arrays as large as X. One is enough: with "
        "the spread of each position, `unit` gives all three gradients.",
    )


def with_no_choice(sample: Function, logits_fn: Function, prompt_t: Any, n: int, key: Any) -> Any:
    """A plain call, with logits that make one token certain."""
    lengths = [0]

    def watched(ids_s: Array) -> Array:
        lengths.append(ids_s.size)
        return logits_fn(ids_s)

    one, other = (plain(sample, watched, prompt_t, n, key) for key in (key, jax.random.key(1)))
    insist(
        max(lengths) >= len(prompt_t) + n - 1,
        f"logits_fn is never given more than {max(lengths)} ids, and needs the text from its "
        "start. Carry one that has room for the prompt and all the new ids.",
    )
    insist(
        np.array_equal(one, other),
        "These logits make one token certain, and yet another key gives another text. "
        "`categorical` takes the logits themselves, and does the softmax.",
    )
    return one


def in_one_scan(sample: Function, logits_fn: Function, prompt_t: Any, n: int, key: Any) -> None:
    few, many = ([logits_fn, prompt_t, tokens, key] for tokens in (n, 3 * n))
    _does_not_grow(sample, few, many, "tokens", "jax.lax.scan")


def at_random(sample: Function, logits_fn: Function, prompt_t: Any, n: int, key: Any) -> None:
    """`logits_fn` gives the same logits everywhere, so all draws follow one softmax."""
    many = jax.vmap(lambda key: sample(logits_fn, jnp.asarray(prompt_t), n, key))
    ids_bn = np.asarray(jitted(many, jax.random.split(key, 4000)))
    right_v = np.asarray(jax.nn.softmax(logits_fn(prompt_t)[0]))
    insist(
        (ids_bn != ids_bn[0]).any(),
        "Every key gives the same text. Draw with jax.random.categorical, and with keys that are "
        "made from `key`.",
    )
    for position, ids_b in enumerate(ids_bn.T):
        shares_v = (ids_b[:, None] == np.arange(len(right_v))).mean(0)
        insist(
            abs(shares_v - right_v).max() < 0.035,
            f"Over many keys, new token {position} has the shares {shares_v.round(2)}, and the "
            f"softmax is {right_v.round(2)}. Look at the key and the logits that `categorical` "
            "gets.",
        )
    is_same_nn = (ids_bn[:, None] == ids_bn[:, :, None]).mean(0)
    for one, other in np.argwhere(np.triu(is_same_nn > 0.9, 1)):
        insist(
            False,
            f"With the same logits, the new tokens {one} and {other} always come out the same: "
            "they are drawn with the same key. Look at which key each turn of the scan gets.",
        )
    insist(
        (ids_bn == jitted(many, jax.random.split(key, 4000))).all(),
        "The same key gives another text: all that is random must come from `key`.",
    )
