"""Devices, for any model: one CPU core, eight TPU chips or a pod.

A device is a chip, or a CPU core that stands in for one. A host is a process with some devices.
A pod is several hosts that all run the same program, each on its own rows of the batch.
"""

import zlib
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class UserError(ValueError):
    """Bad input, not a bug. The message names the cause and the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def fast_dtype() -> str:
    """bfloat16 where the hardware has it: TPUs, and NVIDIA GPUs from the A100 on."""
    device = jax.devices()[0]
    if device.platform == "gpu":
        is_old = device.compute_capability.startswith(("5", "6", "7"))
        return "float32" if is_old else "bfloat16"
    return "bfloat16" if device.platform == "tpu" else "float32"


def fold_key(key: jax.Array, *labels: Any) -> jax.Array:
    """A new random key, made from `key` and labels such as a step, a path or a device's number.

    JAX has no hidden generator: the same key always gives the same numbers.
    """
    for label in labels:
        if isinstance(label, str):
            label = np.uint32(zlib.crc32(label.encode()))
        key = jax.random.fold_in(key, label)
    return key


# A mesh is a grid of devices with named axes; ours has one axis, "data". A PartitionSpec says
# which axes of an array are cut along which axes of the mesh. Together they are a sharding.
_WHOLE = PartitionSpec()  # no cut: every device has a copy
_ROWS = PartitionSpec("data")  # the first axis is cut: every device has some rows


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """A mesh of `devices`, or of every device on every host."""
    return Mesh(np.ravel(jax.devices() if devices is None else devices), ("data",))


def shardings(tree: Any, mesh: Mesh, cut: bool = False) -> Any:
    """A sharding for each array: whole, or else `cut` along the last axis that divides evenly."""

    def sharding(A: Any) -> NamedSharding:
        even = [axis for axis, size in enumerate(np.shape(A)) if size % mesh.size == 0]
        if cut and even:
            uncut = [None] * even[-1]  # the axes before it
            return NamedSharding(mesh, PartitionSpec(*uncut, "data"))
        return NamedSharding(mesh, _WHOLE)

    return jax.tree.map(sharding, tree)


def to_host(tree: Any) -> Any:
    """Whole NumPy copies of the arrays, which stay valid when a step overwrites the originals.
    NumPy has no random keys, so a key is copied as a key."""

    def fetch(A: Any) -> Any:
        if jax.dtypes.issubdtype(getattr(A, "dtype", int), jax.dtypes.prng_key):
            bits = fetch(jax.random.key_data(A))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(A))
        if isinstance(A, jax.Array) and not (A.is_fully_addressable or A.is_fully_replicated):
            A = multihost_utils.process_allgather(A, tiled=True)  # other hosts have parts of it
        return np.array(A)

    return jax.tree.map(fetch, tree)


def place(tree: Any, layout: Any) -> Any:
    """Copy each array to the devices, as its sharding in `layout` says."""

    def put(A: Any, sharding: NamedSharding) -> jax.Array:
        whole = to_host(A)
        return jax.make_array_from_callback(whole.shape, sharding, lambda part: whole[part])

    return jax.tree.map(put, tree, layout)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Give every device its own copy of each array in `tree`."""
    return place(tree, shardings(tree, mesh))


def shard_rows(load: Callable[[Any], Any], items: np.ndarray, mesh: Mesh) -> Any:
    """`load(items)` has a row per item. Deal those rows out; a host loads only its own."""
    mine = np.split(items, jax.process_count())[jax.process_index()]
    sharding = NamedSharding(mesh, _ROWS)

    def put(A: np.ndarray) -> jax.Array:
        if jax.process_count() == 1:  # the same as below, in a third of the time
            return jax.make_array_from_callback(A.shape, sharding, lambda part: A[part])
        return jax.make_array_from_process_local_data(sharding, A)

    return jax.tree.map(put, load(mine))


def on_any_host(problem: str) -> str:
    """This host's problem, or else word of another's. The hosts of a pod must all decide alike."""
    if jax.process_count() > 1 and multihost_utils.process_allgather(bool(problem)).any():
        return problem or "fails on another host"
    return problem


def data_parallel(fn: Callable, mesh: Mesh) -> Callable:
    """Run `fn(shared, rows, key)` on every device, on that device's rows; average the results.

    So `fn` must return means, or else sums and their count. A result that has an entry for each
    row would have rows of different devices averaged together: for those, use plain `jax.jit`.
    """

    def on_one_device(shared: Any, rows: Any, key: jax.Array) -> Any:
        key = fold_key(key, jax.lax.axis_index("data"))  # or all would drop out alike
        results = fn(shared, rows, key)
        return jax.lax.pmean(results, "data") if mesh.size > 1 else results  # pmean would copy

    # shard_map runs a function once per device, and devices talk only in collectives like pmean.
    # If `fn` takes a gradient, JAX by default sums that over the devices. We average it ourselves,
    # so check_vma=False turns the sum off (see docs/sharding.md).
    specs = (_WHOLE, _ROWS, _WHOLE)
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=specs, out_specs=_WHOLE, check_vma=False
    )


# ---- The door to gpt2_extras, which holds what is about hosts, files and signals ----------------


def has_extras() -> bool:
    return find_spec("gpt2_extras") is not None


def door(offered: str, module: dict[str, Any]) -> tuple[Callable, Callable]:
    """The __getattr__ and __dir__ of a module that offers these names of the extras."""
    if (file := Path(module.get("__file__", ""))).is_file():
        module["_SOURCE"] = file.read_bytes()  # for a run's folder: the file may soon be edited

    def find(name: str) -> Any:
        names = offered.split() if has_extras() else []
        if name == "__all__":
            return [own for own in module if own[0] != "_"] + names
        if name in names:
            from gpt2_extras import names as extras

            return extras.find(name, module)
        hint = ", which needs the folder gpt2_extras beside it" if name in offered.split() else ""
        raise AttributeError(f"module {module.get('__name__')!r} has no attribute {name!r}{hint}")

    return find, lambda: {*module, *find("__all__")}


_EXTRAS = """initialize use_cpu_cores hasty_compiler user_cache PEAK_FLOPS
    say from_all_hosts broadcast together stop_requests"""
__getattr__, __dir__ = door(_EXTRAS, globals())
