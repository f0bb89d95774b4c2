"""Stage 6: the chip. Replace each `raise NotImplementedError`, and check as you go:

    python docs/exercises/check.py my_chip.py

A TPU is a machine for multiplying matrices, and the hard part is to keep it fed. This is a v5e:

    HBM, the large slow memory    16 GB. All your arrays live here.
       |   819 GB a second
    VMEM, the small fast memory   128 MiB. Whatever is computed on must first be copied here.
       |
    four matrix units             Each is a grid of 128 by 128 multipliers. Together they do 197
                                  trillion FLOPs a second in bfloat16, a float of 2 bytes.
    a vector unit                 It does the rest, such as exp, on tiles of 8 by 128 numbers.
    links to four other chips     400 GB a second, for all of them and both ways together.

A FLOP is one multiplication or one addition. The chip can do 240 in the time in which one byte
comes from HBM. So work with fewer FLOPs a byte waits for the memory, and work with more waits for
the matrix units. A plot of that limit is called the roofline, and 240 is its ridge.

Attention's scores are many bytes for few FLOPs. A kernel is a program in which you choose what is
copied to VMEM, so it can use the scores there and never write them to HBM. When a model outgrows
one chip, you cut its arrays among several, and then it is the links that you must spare.

You need no TPU: JAX shows what a program would do without running it. No kernel here has run on a
TPU. Yours is interpreted on your CPU, and lowered: translated into the input of the TPU's compiler,
which may still refuse it. The devices are simulated, and a CPU's timings say nothing of a TPU's.

`jnp` works like `np`, but arrays never change, and under `jax.jit` no shape and no `if` may depend
on an array's value. An array's name ends in its axes: b is the row of the batch, h the head, t a
query's position, s a key's, k a head's width, d the model's width, and f the MLP's.

Read next:
    https://jax-ml.github.io/scaling-book/, on rooflines, TPUs and sharding
    https://docs.jax.dev/en/latest/pallas/tpu/details.html, on kernels
    https://docs.cloud.google.com/tpu/docs/v5e, for this chip's numbers
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_transformer import Config, Variables, gelu

# ==== COUNTING ===================================================================================
# A Config has n_layer, n_head, n_embd (d), n_vocab (v) and n_ctx (t). A head's width is d / n_head.
# GPT-2's weights are:
#
#   a table of tokens (v, d) and one of positions (t, d), in which the input is only looked up;
#   in each layer, the matrices (d, 3 d) and (d, d) for attention, and (d, 4 d) and (4 d, d) for
#   the MLP, each with a bias as long as its output, and two norms;
#   a last norm, after which the tokens' table is used again, as a matrix that gives the logits.
#
# A norm has a gain and a bias, of d numbers each. A batch has `rows` rows of n_ctx tokens.


def step_flops(config: Config, rows: int) -> int:
    """The FLOPs in the matrix products of one training step. Leave out all other work.

    A product of (m, p) by (p, n) takes 2 m p n. Besides those with weights, each head has two for
    each row: queries by keys, and probabilities by values. Count them whole, although the causal
    mask hides half. For each product, the backward pass has two as large: one for each factor.

    It may be off by 2%. The checker asks the compiler for its count: `lower(...).cost_analysis()`.
    """
    raise NotImplementedError


def step_bytes(config: Config, rows: int) -> int:
    """The bytes that a training step is given: the least that it must hold, and read from HBM.

    They are the weights, Adam's two running means for each weight, and the batch's inputs and
    targets. Each number takes 4 bytes. Gradients and activations come and go within the step, so
    leave them out. This too is checked against the compiler's count, `memory_analysis()`.
    """
    raise NotImplementedError


class Chip(NamedTuple):
    flops: float  # a second
    bandwidth: float  # bytes a second, to and from HBM together


def product_seconds(m: int, k: int, n: int, chip: Chip) -> float:
    """The least time for a product of (m, k) by (k, n), with all three matrices in bfloat16.

    It reads both factors from HBM once, and writes the result. The chip computes while it copies.
    """
    raise NotImplementedError


# ==== FLASH ATTENTION ============================================================================


def flash_attention(Q_bhtk: Array, K_bhsk: Array, V_bhsk: Array, size: int) -> Array:
    """Causal attention, with `size` keys at a time. `size` divides their number, and t equals s.

    The result, of shape (b, h, t, k), is softmax(scores) @ V. The score of query t for key s is
    their dot product divided by sqrt(k), or -inf if s > t. Never make an array of all queries by
    all keys, not even a mask. Instead, go through the blocks of keys. Use up each block's scores
    before you make the next, and keep only three things for each query:

        top     its largest score so far
        total   the sum of exp(score - top) so far
        mixed   the sum of exp(score - top) * value so far

    The result is mixed / total. When a block raises the top, the two sums were made with the old
    one, so first correct them. Scores can reach the hundreds, of either sign. A query may see
    nothing of a later block, so that block's own largest score can be -inf.

    `jax.lax.fori_loop(0, n, f, carry)` repeats `carry = f(i, carry)`, and the carry must keep its
    shapes. It compiles f once, so i is an array: mask with `jnp.where`, and not with `if`.
    `jax.lax.dynamic_slice_in_dim(A, start, size, axis)` slices from such a start.
    """
    raise NotImplementedError


def flash_kernel(Q_bhtk: Array, K_bhsk: Array, V_bhsk: Array, size: int, interpret: bool) -> Array:
    """The same, as a Pallas kernel that takes `size` queries and keys at a time.

    Write your own, with every product and exp inside it, and pass `interpret` on. All its arrays
    are float32. A CPU multiplies them as they are. A TPU first rounds both factors to bfloat16,
    unless the product is given `precision="highest"`, which you need not do.

    This kernel doubles an array of shape (b, t, k), with 8 positions of one row at a time:

        def kernel(X_ref, out_ref):          # a Ref is a block in VMEM; here its shape is (8, K)
            out_ref[...] = 2 * X_ref[...]    # index a Ref to read it, and assign to write it

        spec = pl.BlockSpec((None, 8, K), lambda b, i: (b, i, 0))
        pl.pallas_call(
            kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), grid=(B, T // 8),
            in_specs=[spec], out_specs=spec, interpret=interpret,
        )(X)

    The kernel runs for each point of the grid. It gets a Ref for each input and then one for the
    result, and can use no array from outside. A spec has a block's shape, where None is a length
    of 1 that the kernel does not see. Its function says which block a point gets, counted in
    blocks. For a TPU, make a block's last two lengths multiples of 8 and 128, or the array's own.

    Let each point take one block of queries, and all the keys and values of its head. In the
    kernel, `pl.program_id(axis)` is the point's index: call it outside any loop.
    `K_ref[pl.ds(start, size), :]` reads `size` rows, and `fori_loop` works. Inside the kernel, keep
    two axes, with keepdims=True. `jax.lax.broadcasted_iota(jnp.int32, shape, axis)` gives each
    entry's index along an axis. The checker interprets small sizes, and lowers for one of 128.
    """
    raise NotImplementedError


# ==== SEVERAL CHIPS ==============================================================================
# A mesh is a grid of devices with named axes, and `mesh.shape[name]` is the length of one.
#
#   jax.shard_map(f, mesh=mesh, in_specs=(a spec for each argument), out_specs=the results' specs)
#
# makes a function that runs f on every device. A spec says how an array is cut among them:
# PartitionSpec(None, "model") cuts its second axis along the mesh's axis "model", and with
# PartitionSpec() each has it whole. f sees only its device's pieces. The out_specs say how the
# pieces that it returns are joined, or with PartitionSpec() that they are all the same. One spec
# can stand for a whole dict. Inside f, devices talk in collectives, which take an array or a dict
# of them, and the name of an axis:
#
#   jax.lax.psum(A, name)                      each gets the sum of all their A: an all-reduce
#   jax.lax.pmean(A, name)                     each gets the mean
#   jax.lax.all_gather(A, name, tiled=True)    each gets all their A, joined along the first axis
#   jax.lax.psum_scatter(A, name, tiled=True)  each gets its share of the sum's first axis, for
#                                              half the traffic of psum


def parallel_mlp(X_btd: Array, up_df: Array, down_fd: Array, bias_d: Array, mesh: Mesh) -> Array:
    """gelu(X @ up) @ down + bias, with the weights cut along the mesh's axis "model".

    This is tensor parallelism. Each device is given only its share of both matrices, and does only
    its share of the multiplying. Devices exchange nothing but one sum. `gelu` needs finished
    numbers, which decides the axis to cut. Every device ends with the whole result. The mesh may
    have other axes: cut nothing along them.

    Use `shard_map`. Or say where arrays lie, and leave the sum to the compiler:
    `A = jax.lax.with_sharding_constraint(A, NamedSharding(mesh, spec))`.
    """
    raise NotImplementedError


LossFn = Callable[[Variables, Array, Array], Array]


def fsdp_gradient(
    variables: Variables, X_bt: Array, Y_bt: Array, loss_fn: LossFn, mesh: Mesh
) -> tuple[Array, Variables]:
    """The loss and its gradient, as `jax.value_and_grad(loss_fn)(variables, X_bt, Y_bt)` gives.

    This is fully sharded data parallelism, with `shard_map`. Along the axis "data", each device has
    its share of the batch's rows, and of the first axis of every array in the dict `variables`.
    It gathers the weights only to use them. The gradients that you return are cut like the
    weights, and their whole sum exists on no device. `loss_fn` is a mean, in which all rows count
    alike. Here too, the mesh may have other axes.

    Pass check_vma=False to shard_map, so that devices exchange only what you tell them to.
    Otherwise JAX may sum gradients over the devices by itself.
    `jax.tree.map(f, grads)` applies f to each array of a dict.
    """
    raise NotImplementedError
