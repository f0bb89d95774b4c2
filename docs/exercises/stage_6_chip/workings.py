"""Probes for what these exercises must do, beyond giving the right numbers."""

import inspect
import math
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import jax
import numpy as np
from checker import programs
from checker.probes import Function, insist, jitted, of_arrays
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def _summed_length(product: Any) -> int:
    (axes, _), _ = product.params["dimension_numbers"]
    return math.prod(product.invars[0].aval.shape[axis] for axis in axes)


def in_blocks(attention: Function, Q: Any, K: Any, V: Any, size: int, *more: Any) -> None:
    B, H, T, width = Q.shape
    sizes = [0]  # of NumPy's arrays, which a jaxpr does not show

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_globals.get("__name__") == attention.__module__:
            sizes.extend(A.size for A in frame.f_locals.values() if isinstance(A, np.ndarray))

    sys.setprofile(watch)
    try:
        program = programs.program(attention, Q, K, V, size, *more)
    finally:
        sys.setprofile(None)
    insist(
        max(programs.largest(program, of_floats=False), *sizes) < T * T,
        f"The numbers are right, but for {T} positions it makes an array of at least {T} by {T}. "
        "That is the memory which flash attention is there to save. Make the mask, like the "
        "scores, for one block of keys at a time.",
    )
    insist(
        programs.peak(program) < B * H * T * T / 2,
        "The numbers are right, but it keeps the scores of many blocks at once. Use up each block "
        "before you make the next.",
    )
    lengths = {_summed_length(product) for product in programs.equations(program, "dot_general")}
    most = max(lengths - {width}, default=size)
    insist(
        most == size,
        f"The numbers are right, but it takes {most} keys at a time, and `size` is {size}. "
        "Loop over blocks of that many keys.",
    )


def in_a_kernel(attention: Function, *args: Any) -> None:
    program = programs.program(attention, *args)
    calls = programs.equations(program, "pallas_call")
    insist(calls, "The numbers are right, but there is no pl.pallas_call, and so no kernel.")
    kernels = [inner for call in calls for inner in programs.inner_programs(call)]
    inside = sum(len(programs.equations(kernel, "dot_general", "exp")) for kernel in kernels)
    insist(
        inside == len(programs.equations(program, "dot_general", "exp")),
        "The numbers are right, but a product or an exp lies outside the kernel, where its result "
        "would go through HBM. Move it inside.",
    )
    in_blocks(attention, *args)
    shapes = [v.aval.shape for op in programs.equations(program, "exp") for v in op.outvars]
    insist(
        all(args[0].shape[2] not in shape for shape in shapes),
        "The numbers are right, but the kernel takes all the queries at once. Let the grid cut "
        "them into blocks of `size`.",
    )


def _as_if_on_a_v5e() -> AbstractContextManager:
    """Newer versions of JAX ask which chip it is, to lower some operations, such as `//`."""
    device = getattr(jax.sharding, "AbstractDevice", None)
    if device is None:
        return nullcontext()
    facts = {"device_kind": "TPU v5e", "num_cores": 1, "platform": "tpu"}
    chip = device(**{name: facts[name] for name in inspect.signature(device).parameters})
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


def lowered_for_a_tpu(attention: Function, *args: Any) -> None:
    call, arrays = of_arrays(attention, args)
    with _as_if_on_a_v5e():
        traced = jax.jit(call).trace(arrays)
        try:
            lowered = traced.lower(lowering_platforms=("tpu",))
        except NotImplementedError as error:  # it comes from no line of the learner's
            path = inspect.unwrap(attention).__code__.co_filename
            for equation in programs.equations(traced.jaxpr.jaxpr):
                name = equation.primitive.name
                insist(
                    not re.search(rf"Unimplemented primitive.*: {name}\.", str(error)),
                    f"It runs when it is interpreted, but {programs.place_of(equation, path)} "
                    f"uses `{name}`, which a TPU's kernels lack in this version of JAX. To take "
                    "some rows, index the Ref itself: `K_ref[pl.ds(start, size), :]`.",
                )
            raise
    insist(
        "tpu_custom_call" in lowered.as_text(),
        "Even with interpret=False, the kernel is only interpreted. Pass `interpret` on.",
    )


def cut_by_model(
    mlp: Function, X_btd: Any, up_df: Any, down_fd: Any, bias_d: Any, mesh: Mesh
) -> None:
    """Read one device's compiled program, so it does not matter who wrote the collectives."""
    call, arrays = of_arrays(mlp, [X_btd, up_df, down_fd, bias_d, mesh])
    whole = NamedSharding(mesh, PartitionSpec())
    compiled: Any = jax.jit(call, in_shardings=whole, out_shardings=whole).lower(arrays).compile()
    share = compiled.cost_analysis()["flops"] / (4 * X_btd.size * len(down_fd))
    insist(
        share < 1.5 / mesh.shape["model"],
        f"The numbers are right, but each of {mesh.shape['model']} devices does "
        f"{min(share, 1):.0%} of the multiplying. Cut both matrices along the axis f, and let a "
        "device use only its share.",
    )
    for manual in programs.equations(jax.make_jaxpr(call)(arrays).jaxpr, "shard_map"):
        (inner,) = programs.inner_programs(manual)
        insist(
            not {up_df.shape, down_fd.shape} & {given.aval.shape for given in inner.invars},
            "The numbers are right, but each device is given a whole matrix, so no memory is "
            "saved. Let in_specs cut both.",
        )
    kinds = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"
    found = re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())
    insist(
        found in (["all-reduce"], ["reduce-scatter", "all-gather"]),
        f"The numbers are right, but the devices' exchanges are: {', '.join(found) or 'none'}. "
        "There should be just one sum, an all-reduce. With the columns of `up` and the rows of "
        "`down` cut alike, a device needs nothing from the others until the end.",
    )


def stays_cut(
    gradient: Function, W: Any, X_bt: Any, Y_bt: Any, loss_fn: Function, mesh: Mesh
) -> None:
    rows = []

    def watched(variables: Any, X_bt: Any, Y_bt: Any) -> Any:
        rows.append(len(X_bt))
        return loss_fn(variables, X_bt, Y_bt)

    program = programs.program(gradient, W, X_bt, Y_bt, watched, mesh)
    insist(
        programs.equations(program, "shard_map"),
        "The numbers are right, but it does not use jax.shard_map.",
    )
    insist(
        max(rows) < len(X_bt),
        f"The numbers are right, but loss_fn is given all {len(X_bt)} rows, so no work is shared. "
        "Cut them with in_specs, and have the inner function use its own arguments.",
    )

    def sizes(*collectives: str) -> list[int]:
        found = programs.equations(program, *collectives)
        return [programs.size(variable) for equation in found for variable in equation.outvars]

    total = sum(A.size for A in W.values())
    insist(
        sum(sizes("all_gather")) >= total,
        "The numbers are right, but some weights are never gathered, so each device must have had "
        "them whole. Cut them with in_specs, and use what all_gather makes of those shares.",
    )
    insist(
        max(sizes("psum"), default=1) == 1 and sizes("reduce_scatter", "all_to_all", "ppermute"),
        "The numbers are right, but a gradient is summed whole on every device. Cutting it "
        "afterwards saves neither the memory nor the traffic. Use jax.lax.psum_scatter.",
    )
    _, grads = jitted(gradient, W, X_bt, Y_bt, loss_fn, mesh)
    insist(
        all(
            G.sharding.shard_shape(G.shape)[0] * mesh.shape["data"] == len(G)
            for G in grads.values()
        ),
        "The numbers are right, but the gradients that it returns are not cut along their first "
        "axis. Leave each device with its share, and say so in out_specs.",
    )
