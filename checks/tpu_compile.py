"""Will it fit, and how fast might it be? Compile the real steps for a TPU that is not here.

    pip install "jax[tpu]"      # in a venv of its own; it brings the TPU compiler
    python checks/tpu_compile.py --topology v5e:2x4 --preset gpt2 --tokenizer gpt2

It takes the training flags of jax_transformer.py, or with LESSON=mine those of mine.py. Nothing
runs: times are the compiler's estimates, and leave out the time that collectives take. Nor is any
shortcut tried: an edit that turns one off needs more time and memory than this says.
"""

import importlib
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

# Without these, libtpu would ask a cloud metadata server which TPU it is on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_ACCELERATOR_TYPE="v5litepod-8",
)
sys.path[:0] = [str(Path(__file__).resolve().parent.parent), os.getcwd()]

import jax  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

import tpu_utils  # noqa: E402
from gpt2_extras import Lesson  # noqa: E402
from gpt2_extras.commands import flags  # noqa: E402
from gpt2_extras.run import fitting, settings  # noqa: E402
from gpt2_extras.system import chips  # noqa: E402

_LESSON = Lesson(vars(importlib.import_module(os.getenv("LESSON", "jax_transformer"))))
_TOPOLOGIES = ["v2:2x2", "v3:2x2", "v4:2x2x1", "v5e:2x4", "v5p:2x2x1", "v6e:2x2", "v5e:16x16"]
# device_kind -> GiB of memory, and the FLOPs of its matrix units in one cycle. The peak rate
# divided by the latter is the clock.
_DEVICES = {
    "TPU v2": (8, 2 * 128**2),
    "TPU v3": (16, 4 * 128**2),
    "TPU v4": (32, 16 * 128**2),
    "TPU v5 lite": (16, 8 * 128**2),
    "TPU v5": (96, 16 * 128**2),
    "TPU v6 lite": (32, 8 * 256**2),
}
_COLLECTIVE = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
_SHAPE = re.compile(r"\b([a-z]+?\d+|pred)\[([\d,]*)\]")


@dataclass(frozen=True)
class _Instruction:
    name: str
    opcode: str
    results: list[tuple[str, int]]  # the dtype and size of each
    text: str  # what follows the opcode


class _Program:
    """A compiled program, read from its text."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[_Instruction]] = {}
        for line in text.splitlines():
            if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if head[1] else head[2]] = []
            elif found := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)", line):
                results = [
                    (dtype, math.prod(int(n) for n in sizes.split(",") if n))
                    for dtype, sizes in _SHAPE.findall(found[2])
                ]
                current.append(_Instruction(found[1], found[3], results, found[4]))

    def _trips(self, loop: _Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.text):
            return int(known[1])
        condition = self.computations[re.findall(r"condition=%([\w.-]+)", loop.text)[0]]
        (limit,) = (step for step in condition if step.opcode == "constant")
        return int(limit.text.split(")")[0])

    def run(self, name: str = "ENTRY", times: int = 1) -> Iterator[tuple[_Instruction, int]]:
        """Every instruction, and how many times it runs: loops count in full."""
        for step in self.computations[name]:
            yield step, times
            trips = self._trips(step) if step.opcode == "while" else 1
            for inner in re.findall(r"(?:calls|body|to_apply)=%([\w.-]+)", step.text):
                yield from self.run(inner, times * trips)

    def cycles(self) -> int:
        pattern = re.compile(r'"estimated_cycles":"(\d+)"')
        return sum(times * int(n) for step, times in self.run() for n in pattern.findall(step.text))

    def collectives(self) -> tuple[Counter[str], int]:
        """How often each kind runs, and how many numbers they produce in all."""
        kinds, numbers = Counter[str](), 0
        for step, times in self.run():
            if kind := re.fullmatch(f"({_COLLECTIVE})(-done)?", step.opcode):
                kinds[kind[1]] += times
                numbers += times * sum(size for _, size in step.results)
        return kinds, numbers

    def matmuls(self) -> Counter[str]:
        """The matrix products (a TPU calls them convolutions), by the dtypes of their operands."""
        dtypes = {step.name: step.results[0][0] for step, _ in self.run() if step.results}
        products = (step for step, _ in self.run() if step.opcode == "convolution")
        operands = (re.findall(r"%([\w.-]+)", step.text)[:2] for step in products)
        return Counter(" x ".join(sorted(dtypes[name] for name in pair)) for pair in operands)


def _report(title: str, lowered: Any, kind: str, flops: float = 0) -> dict[str, Any]:
    """Compile, print and return the facts. `flops` is the useful work of one device."""
    print(f"  {title}", flush=True)
    compiled = lowered.compile()
    program, memory = _Program(compiled.as_text()), compiled.memory_analysis()
    donated, scratch = memory.alias_size_in_bytes, memory.temp_size_in_bytes
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes - donated + scratch
    kinds, numbers = program.collectives()
    room, per_cycle = _DEVICES.get(kind, ("?", 0))
    parts = f"{scratch / 2**30:.2f} scratch, {donated / 2**30:.2f} donated"
    print(f"    memory       {total / 2**30:.2f} of {room} GiB a device ({parts})")
    print(f"    matmuls      {dict(program.matmuls()) or 'none'}")
    print(f"    collectives  {f'{dict(kinds)}, {numbers:,} numbers' if kinds else 'none'}")
    cycles = program.cycles()
    if cycles and per_cycle:
        milliseconds = 1e3 * cycles * per_cycle / chips.PEAK_FLOPS[kind]
        use = f", {flops / cycles / per_cycle:.1%} utilisation" if flops else ""
        print(f"    estimate     {cycles / 1e6:.1f}M cycles, {milliseconds:.2f} ms{use}")
    else:
        print("    estimate     none for this chip")
    facts = dict(memory=total, donated=donated, crossing=numbers, cycles=cycles)
    return facts | {"matmuls": program.matmuls(), "text": compiled.as_text()}


def _devices(topology: str) -> list[Any]:
    # A v4 VM shows each chip's two cores as one device. Here that has to be asked for.
    options = {"chip_config_name": "megacore"} if topology.startswith("v4") else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **options).devices
    except (RuntimeError, ValueError) as error:
        advice = f'install "jax[tpu]", and name a topology such as {", ".join(_TOPOLOGIES)}'
        raise tpu_utils.UserError(f"no compiler for {topology} ({error}): {advice}") from None


def _placed(A: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(A.shape, A.dtype, sharding=sharding)


def _step(variables: Any, plan: settings.Plan, mesh: Mesh) -> Any:
    """The lesson's training step, traced on shapes alone."""
    state = jax.eval_shape(_LESSON.init_state, variables)
    state = jax.tree.map(_placed, state, _LESSON.state_layout(state, plan.recipe, mesh))
    X_bt = jax.ShapeDtypeStruct((plan.recipe.batch_size, plan.config.n_ctx), "int32")
    X_bt = _placed(X_bt, NamedSharding(mesh, PartitionSpec("data")))
    shortcuts = _LESSON.Shortcuts(blocked=True, rounded=True, cut=True)  # those of GPT-2
    how = plan.config, plan.recipe, mesh, None, shortcuts
    return _LESSON.train_step.trace(state, (X_bt, X_bt), *how)


def _decoding(variables: Any, config: Any, device: Any) -> Any:
    """Feeding one token, when the cache has room for a whole context."""
    one = NamedSharding(tpu_utils.make_mesh([device]), PartitionSpec())
    cache = _LESSON.empty_cache.eval_shape(config, config.n_ctx)
    arguments = variables, cache, jax.ShapeDtypeStruct((1, 1), "int32")
    arguments = jax.tree.map(lambda A: _placed(A, one), arguments)
    with patch.object(jax, "default_backend", lambda: "tpu"):  # or it takes a CPU's shortcuts
        return _LESSON.decode_step.trace(*arguments, 0, 1, config)


def _compile_for(topology: str, wish: settings.Plan, decoding: bool) -> dict[str, dict[str, Any]]:
    """The facts about the training step on one topology, and perhaps the decoding step."""
    mesh = tpu_utils.make_mesh(_devices(topology))
    fitted = fitting.fit(wish, mesh, "bfloat16")
    config, recipe, kind = fitted.config, fitted.recipe, mesh.devices[0].device_kind
    shapes = _LESSON.variable_shapes(config)
    variables = {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in shapes.items()}
    print(f"{topology}: {mesh.size} x {kind}")
    rows = recipe.batch_size // mesh.size
    title = f"training step, {rows} x {config.n_ctx} tokens a device in {recipe.accumulate} parts"
    flops = rows * config.n_ctx * chips.flops_per_token(config)
    facts = {"training": _report(title, _step(variables, fitted, mesh).lower(), kind, flops)}
    facts["training"]["weights"] = sum(map(math.prod, shapes.values()))
    if decoding:
        lowered = _decoding(variables, config, mesh.devices[0]).lower()
        facts["decoding"] = _report("decoding step, full cache", lowered, kind)
    return facts


def _main() -> None:
    kinds = [settings.Options, _LESSON.Config, _LESSON.Recipe]
    usage = "python checks/tpu_compile.py [flags]"
    parser = flags.Parser("flags of train", kinds, usage, __doc__)
    usual = f"default: {' '.join(_TOPOLOGIES)}"
    parser.add_argument("--topology", nargs="+", default=_TOPOLOGIES, help=usual)
    parser.add_argument("--no-decoding", action="store_true", help="only the training step")
    fits = True
    try:
        _, given = parser.flags(sys.argv[1:])
        wanted, decoding = given.pop("topology"), not given.pop("no_decoding")
        wish = settings.make_plan(_LESSON, given)
        for topology in wanted:
            try:
                _compile_for(topology, wish, decoding)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                print("    does not fit: try --accumulate, --remat or --shard-adam")
                print(f"    {str(error).splitlines()[0]}")
                fits = False
    except tpu_utils.UserError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if fits else 1)


if __name__ == "__main__":
    _main()
