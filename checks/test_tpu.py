"""What JAX hands to the TPU compiler for a small model, and what the compiler makes of it.

The second needs no TPU, but its compiler. It runs only if you ask for it, with TPU_COMPILER=1.
"""

import math
import os
import re
import sys
import types

import jax
import numpy as np
import pytest
import tpu_compile
from processes import PRODUCT

import tpu_utils
from gpt2_extras.run import settings

SMALL = dict(n_layer=1, n_embd=128, n_head=2, n_ctx=128)
needs_compiler = pytest.mark.skipif(not os.getenv("TPU_COMPILER"), reason="set TPU_COMPILER=1")
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture
def jt(monkeypatch):
    """The lesson, with each of its questions whether it is on a CPU answered with no."""
    monkeypatch.setitem(sys.modules, "on_tpu", lesson := types.ModuleType("on_tpu"))
    exec(PRODUCT.read_text().replace('"cpu"', '"not here"'), vars(lesson))
    return lesson


def lowered(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text()


def zeros(jt, config):
    return {path: np.zeros(shape, "f") for path, shape in jt.variable_shapes(config).items()}


def traced_step(jt, config):
    state, X_bt = jt.init_state(zeros(jt, config)), np.zeros((32, config.n_ctx), np.int32)
    shortcuts = jt.Shortcuts(blocked=True, rounded=True, cut=True)
    how = config, jt.Recipe(accumulate=2), tpu_utils.make_mesh(), None, shortcuts
    return state, jt.train_step.trace(state, (X_bt, X_bt), *how)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("work", ["step", "prompt", "token", "eight tokens"])
def test_the_compiler_is_handed_the_right_products_and_donated_arrays(jt, work, dtype):
    config = jt.Config(**SMALL, dtype=dtype)
    if work == "step":
        given, traced = traced_step(jt, config)
    else:
        rows, length = {"prompt": (1, 128), "token": (1, 1), "eight tokens": (8, 1)}[work]
        given, X_bt = jt.empty_cache(config, 128), np.zeros((rows, length), np.int32)
        if rows > 1:
            given = {path: A[None].repeat(rows, axis=0) for path, A in given.items()}
        start = 0 if work == "prompt" else 5
        traced = jt.decode_step.trace(zeros(jt, config), given, X_bt, start, length, config)
    text = lowered(traced)
    pattern = r"dot_general.*precision = \[(.*?)\].*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)"
    precision, name = ("HIGHEST", "f32") if dtype == "float32" else ("DEFAULT", "bf16")
    products = re.findall(pattern, text)
    assert set(products) == {(f"{precision}, {precision}", name, name)}
    assert len(products) == text.count("dot_general")
    donated = re.findall("tf.aliasing_output|jax.buffer_donor", text)
    assert len(donated) == len(jax.tree.leaves(given))


def test_a_long_step_reduces_each_gradient_once_and_computes_nothing_twice(jt):
    state, traced = traced_step(jt, jt.Config(**SMALL | {"n_ctx": 384}, dtype="bfloat16"))
    text = lowered(traced)
    reduced = re.findall(r"(?s)all_reduce.*?\}\) : \(tensor<((?:\d+x)*)f32>", text)
    numbers = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in reduced)
    assert numbers == sum(map(np.size, state.variables.values())) + 1  # and the loss
    (each_device,) = (e for e in traced.jaxpr.eqns if e.primitive.name == "shard_map")
    (loop,) = (e for e in each_device.params["jaxpr"].eqns if e.primitive.name == "scan")
    assert "psum" in str(each_device) and "psum" not in str(loop)
    assert "optimization_barrier" not in text  # jax.checkpoint would put those in


def test_tpu_compile_traces_the_decoding_of_a_tpu():
    config = tpu_compile._LESSON.Config(**SMALL)
    variables = zeros(tpu_compile._LESSON, config)
    text = lowered(tpu_compile._decoding(variables, config, jax.devices()[0]))
    assert "HIGHEST" in text and "DEFAULT" not in text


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
