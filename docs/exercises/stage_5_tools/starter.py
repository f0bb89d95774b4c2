"""Stage 5: JAX's own tools. Replace each `raise NotImplementedError`, and check as you go:

    python docs/exercises/check.py my_tools.py

JAX does not read your code. It calls your function once on tracers, which are arrays with a shape
but no numbers, and writes down each operation that they meet. That list is a jaxpr. Print one:

    print(jax.make_jaxpr(lambda x: jnp.sin(x) * 2)(1.0))

Every tool of JAX's makes a new list from it. `jit` compiles the list. `grad` adds each operation's
slope, from the last to the first. A Python loop is not in the list, but only what it did: 48 turns
leave 48 copies, and all are compiled. This stage is about the tools that keep the list short:

    jax.vmap(f)          gives every operation of f one more axis. It is for turns that do not
                         depend on each other, and does them all at once.
    jax.lax.scan(f, ...) keeps one copy of f, and runs it again and again. It is for turns that do.
    jax.custom_vjp       puts your own backward pass in the place of JAX's.

A Python loop gives the same numbers, so the checker reads your jaxpr too.

`jnp` works like `np`, but arrays never change: write `A = A.at[i].set(x)`. An index out of range
gives the nearest entry, and no error. Under jit, vmap and scan, no shape may depend on a value: you
can index with a tracer, but not slice up to it. Neither may an `if`: write `jnp.where(test, A, B)`.
The tools above take dicts and tuples of arrays, and `jnp` does not. `jax.tree.map(f, one)` applies
f to each array of such a nest, and `jax.tree.map(f, one, other)` to the matching arrays of two.

An array's name ends in its axes: b is the row of the batch, t or s the position, d the model's
width, v the vocabulary, and n the part of a batch.

Read next:
    https://docs.jax.dev/en/latest/jaxpr.html
    https://docs.jax.dev/en/latest/notebooks/Custom_derivative_rules_for_Python_code.html
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_transformer import Config, Context, Variables, block

# `variables` is a dict of arrays. X_bt holds token ids, and Y_bt the target that should follow
# each. A Y of -1 is no target. A loss_fn(variables, X_bt, Y_bt) gives the mean loss over the
# targets. `jax.grad(loss_fn)` takes the same arguments, and gives a dict like `variables`.
# `jax.value_and_grad(loss_fn)` gives the loss and that dict.
LossFn = Callable[[Variables, Array, Array], Array]


def per_example_gradients(
    loss_fn: LossFn, variables: Variables, X_bt: Array, Y_bt: Array
) -> Variables:
    """The gradient of each row's own loss: a dict like `variables`, with a new first axis b.

    `jax.vmap(f, in_axes=(...))` makes a function that acts as if it called f on each index of its
    arguments' first axis, and stacked the results. in_axes has an entry for each argument: 0 to go
    along its first axis, or None to pass it whole. So f sees one row, with no axis b, while
    `loss_fn` takes only batches. Every row has a target.

    Use no loop, not even a scan. Twice the rows may take only twice the memory. That rules out
    `jax.jacrev` of all the rows' losses, which goes back through the whole batch for each row.
    """
    raise NotImplementedError


def accumulated_gradient(
    loss_fn: LossFn, variables: Variables, X_nbt: Array, Y_nbt: Array
) -> tuple[Array, Variables]:
    """The loss and the gradient of a batch that comes in n parts, as if it had come whole.

    That saves memory, if only one part's activations and gradient exist at a time. Every target
    counts alike, and the parts have unequal numbers of them. Some have none: `loss_fn` then
    divides 0 by 0, so its value and its gradient may be NaN. The whole batch has at least one.
    Use a scan, and keep no gradient or activation for each part.

    `carry, ys = jax.lax.scan(f, carry, xs)` does this, and then stacks the ys:

        for x in xs:                # along the first axis, of every array if xs is a tuple or dict
            carry, y = f(carry, x)  # the carry keeps its shapes and dtypes; y may be None
    """
    raise NotImplementedError


def scanned_blocks(config: Config, stacked: Variables, X_btd: Array) -> Array:
    """Pass X through all of a transformer's blocks, from the first, with a scan.

    `block(Context(config, variables), X_btd)` is one block, if `variables` has its weights under
    names such as "ln_1.weight". `stacked` has those names, and each array has a first axis of
    layers. The jaxpr must be as long for 48 layers as for 2, and `jax.grad` must work on it.
    """
    raise NotImplementedError


def lean_norm(X_btd: Array, gain_d: Array, bias_d: Array) -> Array:
    """Layer norm, with a backward pass that keeps just one array as large as X.

    The result is unit * gain + bias, where unit = (X - mean) / sqrt(variance + 1e-5). The mean and
    the variance are over the axis d, and the variance divides by d. X may lie far from 0.

    Until the backward pass runs, JAX keeps whatever the slope of each small operation needs: here
    several arrays as large as X. To choose for yourself, put `@jax.custom_vjp` above this `def`,
    write two more functions below it, and then call `lean_norm.defvjp(forward, backward)`.

        forward(X, gain, bias)  returns the result, and a tuple of the arrays to keep.
        backward(kept, dY)      returns (dX, dgain, dbias). dA is the gradient of the loss by A.

    Arrays with one number for each position, or with the shape (d,), are small: keep any.
    Stage 3 derives the gradients. To be given them, add `lean_norm --hint` to the command.
    """
    raise NotImplementedError


def scanned_sample(
    logits_fn: Callable[[Array], Array], prompt_t: Array, tokens: int, key: Array
) -> Array:
    """Draw `tokens` ids, each after the prompt and those before it. Return only the new ones.

    `logits_fn(ids_s)` takes a text from its start, of any length, and gives logits_sv. Row i is for
    the token after ids_s[i], and depends on no later id. Shapes cannot change within a scan, so
    carry a text that has its full length from the start, and fill it in. `tokens` is a Python int
    above 0, and the jaxpr must not grow with it.

    `jax.random.categorical(key, logits_v)` draws an id from softmax(logits). The same key gives
    the same draw, so each token needs its own: `jax.random.split(key, n)` makes an array of n.
    """
    raise NotImplementedError
