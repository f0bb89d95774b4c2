"""What the real TPU compiler makes of a small model. Needs "jax[tpu]", and no TPU."""

import re

import pytest
import tpu_compile

from gpt2_extras.run import settings

SMALL = dict(n_layer=1, n_embd=128, n_head=2, n_ctx=128)


def compile_for(topology, decoding=False, **given):
    plan = settings.make_plan(tpu_compile._LESSON, SMALL | given)
    return tpu_compile._compile_for(topology, plan, decoding)


@pytest.mark.parametrize("topology", ["v3:2x2", "v5e:16x16"])
def test_matmuls_are_bfloat16_and_state_is_donated_and_gradients_cross_once(topology):
    pod = topology == "v5e:16x16"  # it also takes dropout and remat, which are slow to compile
    more = dict(batch_size=1024, dropout=0.1, remat=True) if pod else dict(batch_size=32)
    training, decoding = compile_for(topology, True, accumulate=2, **more).values()
    assert set(training["matmuls"]) == {"bf16 x bf16"}
    assert training["donated"] >= 3 * 4 * training["weights"]
    assert training["weights"] <= training["crossing"] < 1.5 * training["weights"]
    assert decoding["donated"] >= 2 * 2 * 128 * 128 and decoding["crossing"] == 0


def test_loops_are_counted_in_full():
    few, many = (
        compile_for("v5e:2x4", accumulate=n, batch_size=64 * n)["training"] for n in (2, 8)
    )
    assert 3 < many["cycles"] / few["cycles"] <= 4.2
    assert many["crossing"] == few["crossing"]


def test_float32_is_multiplied_in_full_and_adam_can_be_shared_out():
    training = compile_for("v5e:2x4", dtype="float32", shard_adam=True, n_embd=256)["training"]
    products = re.findall(r" convolution\(.*", training["text"])
    assert products and all("operand_precision={highest,highest}" in line for line in products)
    assert 4 * training["weights"] < training["donated"] < 1.6 * 4 * training["weights"]
