"""What JAX hands to the TPU compiler for a small model, and what the compiler makes of it.

The second needs "jax[tpu]", and no TPU.
"""

import re
from importlib.util import find_spec

import jax
import numpy as np
import pytest
import tpu_compile

import jax_transformer as jt
import tpu_utils
from gpt2_extras.run import settings

SMALL = dict(n_layer=1, n_embd=128, n_head=2, n_ctx=128)
needs_compiler = pytest.mark.skipif(not find_spec("libtpu"), reason="libtpu is not installed")


@pytest.mark.parametrize("work", ["step", "prompt", "token", "eight tokens"])
def test_the_compiler_is_handed_bfloat16_products_and_donated_arrays(work):
    config = jt.Config(**SMALL, dtype="bfloat16")
    shapes = jt.variable_shapes(config)
    variables = {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}
    if work == "step":
        given, X_bt = jt.init_state(variables), np.zeros((32, 128), np.int32)
        traced = jt.train_step.trace(
            given, (X_bt, X_bt), config, jt.Recipe(), tpu_utils.make_mesh()
        )
    else:
        rows, length = {"prompt": (1, 128), "token": (1, 1), "eight tokens": (8, 1)}[work]
        given, X_bt = jt.empty_cache(config, 128), np.zeros((rows, length), np.int32)
        if rows > 1:
            given = {path: A[None].repeat(rows, axis=0) for path, A in given.items()}
        start = None if work == "prompt" else 5
        traced = jt.decode_step.trace(variables, given, X_bt, start, length, config)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
    assert set(products) == {("bf16", "bf16")}
    assert len(re.findall("tf.aliasing_output|jax.buffer_donor", text)) == len(
        jax.tree.leaves(given)
    )


def compile_for(topology, decoding=False, **given):
    plan = settings.make_plan(tpu_compile._LESSON, SMALL | given)
    return tpu_compile._compile_for(topology, plan, decoding)


@needs_compiler
@pytest.mark.parametrize("topology", ["v3:2x2", "v5e:16x16"])
def test_matmuls_are_bfloat16_and_state_is_donated_and_gradients_cross_once(topology):
    pod = topology == "v5e:16x16"  # it also takes dropout and remat, which are slow to compile
    more = dict(batch_size=1024, dropout=0.1, remat=True) if pod else dict(batch_size=32)
    training, decoding = compile_for(topology, True, accumulate=2, **more).values()
    assert set(training["matmuls"]) == {"bf16 x bf16"}
    assert training["donated"] >= 3 * 4 * training["weights"]
    assert training["weights"] <= training["crossing"] < 1.5 * training["weights"]
    assert decoding["donated"] >= 2 * 2 * 128 * 128 and decoding["crossing"] == 0


@needs_compiler
def test_loops_are_counted_in_full():
    few, many = (
        compile_for("v5e:2x4", accumulate=n, batch_size=64 * n)["training"] for n in (2, 8)
    )
    assert 3 < many["cycles"] / few["cycles"] <= 4.2
    assert many["crossing"] == few["crossing"]


@needs_compiler
def test_float32_is_multiplied_in_full_and_adam_can_be_shared_out():
    training = compile_for("v5e:2x4", dtype="float32", shard_adam=True, n_embd=256)["training"]
    products = re.findall(r" convolution\(.*", training["text"])
    assert products and all("operand_precision={highest,highest}" in line for line in products)
    assert 4 * training["weights"] < training["donated"] < 1.6 * 4 * training["weights"]
