"""Time the product and its peers in turn, on whatever backend is here, and print ratios.

    pip install torch transformers matplotlib gguf
    micromamba install -c conda-forge llama.cpp
    python checks/benchmark.py tinyshakespeare.txt [ROW ...] [--before CHECKOUT]

Every run is a new process with an empty compilation cache. docs/performance.md explains the rows.
To time the product on another version of JAX, set JAX_PYTHON to the Python that has it.
"""

import argparse
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import product
from pathlib import Path
from statistics import NormalDist, median

_ROOT = Path(__file__).resolve().parent.parent
_BUNDLED = _ROOT / "data/shakespeare.txt"
_RECIPE_SHAPE = "--n-layer 4 --n-head 4 --n-embd 128 --n-ctx 64"
_GPT2_SHAPE = "--n-layer 12 --n-head 12 --n-embd 768 --n-ctx 1024"


@dataclass
class _Result:
    seconds: float
    gigabytes: float  # of resident memory, at its peak
    lines: list[tuple[float, str]]  # each with the second at which it came

    def series(self, pattern: str) -> list[tuple[float, float]]:
        found = ((second, re.search(pattern, line)) for second, line in self.lines)
        return [(second, float(match[1].replace(",", ""))) for second, match in found if match]

    def losses(self) -> list[tuple[float, float]]:
        return self.series(r"^step +\d+ +loss ([\d.]+)")

    def val_loss(self) -> float:
        return self.series(r"val_loss ([\d.]+)")[-1][1]

    def speed(self) -> float:
        """Tokens a second, without the first third of the readings."""
        speeds = [speed for _, speed in self.series(r"([\d,.]+) tokens/s")]
        return median(speeds[len(speeds) // 3 :])


def _run(
    *arguments: object, flags: str = "", cache: str = "", checkout: Path = _ROOT, python: str = ""
) -> _Result:
    python = python or os.getenv("JAX_PYTHON", sys.executable)
    models = os.getenv("HF_HOME", str(Path.home() / ".cache/huggingface"))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        private = {
            "XDG_CACHE_HOME": cache or scratch,
            "HF_HOME": models,
            "PYTHONPATH": str(checkout),
        }
        command, start = [python, *map(str, arguments), *flags.split()], time.monotonic()
        process = subprocess.Popen(
            command, cwd=scratch, env=os.environ | private, stdout=subprocess.PIPE, stderr=errors
        )
        lines = [(time.monotonic() - start, line.decode()) for line in process.stdout or []]
        _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return _Result(time.monotonic() - start, usage.ru_maxrss * unit / 1e9, lines)


def _ours(*arguments: object, flags: str = "", cache: str = "") -> _Result:
    return _run(_ROOT / "jax_transformer.py", *arguments, flags=flags, cache=cache)


def _peer(*arguments: object, flags: str = "") -> _Result:
    return _run(_ROOT / "checks/torch_peer.py", *arguments, flags=flags, python=sys.executable)


def _compare(
    title: str, ours: Callable[[], float], peer: Callable[[], float], rounds: int = 3
) -> None:
    pairs = [(ours(), peer()) for _ in range(rounds)]
    ratios = sorted(a / b for a, b in pairs)
    figures = "ours {:,.1f}, peer {:,.1f}".format(*map(median, zip(*pairs, strict=True)))
    print(f"{title}: {figures}, ratio {median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def _plot(runs: dict[str, _Result], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        (line,) = axes.plot(*zip(*run.losses(), strict=True), label=name, linewidth=1)
        end = run.seconds, run.val_loss()
        axes.plot(*end, "o", color=line.get_color())
        axes.annotate(f"{end[1]:.2f}", end, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="seconds since the process started", ylabel="loss", xlim=0, ylim=(1.3, 2.8))
    axes.set_title("Lines: loss of a training batch. Dots: val_loss at exit.", fontsize=10)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def _recipes(text: Path) -> None:
    """Each preset on three seeds, with a run of the peer beside each."""
    for seed in range(3):
        runs = {p: _ours(text, flags=f"--preset {p} --seed {seed}") for p in ("quick", "small")}
        peer = runs["nanoGPT's CPU recipe in PyTorch"] = _peer("train", text)
        for name, run in runs.items():
            times = f"{run.seconds:.1f} s, ratio {run.seconds / peer.seconds:.3f}"
            first = f"first loss at {run.losses()[0][0]:.1f} s"
            print(f"seed {seed}, {name}: val_loss {run.val_loss():.4f} in {times}, {first}")
        if seed == 0:
            _plot(runs, _ROOT / "docs/loss.svg")


def _texts(text: Path) -> None:
    """The presets on the bundled text, and on a tenth of the given one."""
    with tempfile.NamedTemporaryFile() as tenth:
        Path(tenth.name).write_bytes(text.read_bytes()[: text.stat().st_size // 10])
        for name, path in ("bundled", _BUNDLED), ("a tenth", tenth.name):
            for preset in "quick", "small":
                run = _ours(path, "--preset", preset)
                print(f"{name}, {preset}: val_loss {run.val_loss():.4f} in {run.seconds:.1f} s")


def _edits(text: Path) -> None:
    """The steps of docs/llama.md and then Muon, each on top of the last, with three seeds."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    steps = ["Rotary positions", "RMSNorm", "No biases", "SwiGLU", "Grouped queries", "Muon"]
    losses: dict[str, list[float]] = {name: [] for name in ["GPT-2", *steps]}
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(_ROOT / "jax_transformer.py", f"{scratch}/0.py")
        for i, step in enumerate(steps, 1):
            page = "editing.md" if step == "Muon" else "llama.md"
            with open(f"{scratch}/{i}.py", "w") as file:
                before = os.environ | {"LESSON": f"{scratch}/{i - 1}"}
                command = [sys.executable, str(_ROOT / "docs/apply.py"), page, step]
                subprocess.run(command, stdout=file, env=before, check=True)
        for seed, (i, name) in product(range(3), enumerate(losses)):
            flags = f"--steps 1000 --log-every 100 --seed {seed} --out {scratch}/runs/{i}-{seed}"
            run = _run(f"{scratch}/{i}.py", text, flags=flags, cache=scratch)
            losses[name].append(run.val_loss())
            print(
                f"seed {seed}, {name}: val_loss {run.val_loss()} in {run.seconds:.0f} s", flush=True
            )
        print("".join(line for _, line in _ours("compare", f"{scratch}/runs").lines))
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for i, (name, values) in enumerate(losses.items()):
        axes.plot(values, [f"+ {name}" if i else name] * len(values), "o", color="C0", alpha=0.6)
    axes.set(xlabel="val_loss after 1,000 steps, for each of three seeds")
    axes.invert_yaxis()
    figure.savefig(_ROOT / "docs/llama.svg", metadata={"Date": None})


def _steps(text: Path, flags: str, ours: str = "", peer: str = "") -> None:
    _compare(
        f"tokens/s, {flags} {peer}",
        lambda: _ours(text, flags=f"{flags} {ours}").speed(),
        lambda: _peer("train", text, flags=f"{flags} {peer}").speed(),
    )


def _step(text: Path, peer: str = "") -> None:
    """A steady training step at the shape of the peer's recipe."""
    for batch, steps in (12, 180), (32, 90):
        _steps(
            text, f"{_RECIPE_SHAPE} --batch-size {batch} --steps {steps} --log-every 10", peer=peer
        )


def _compiled(text: Path) -> None:
    """The same against torch.compile, whose time to compile is not counted."""
    _step(text, peer="--compile")


def _gpt2_folder() -> str:
    where = "from gpt2_extras.model import hub\nwith hub.opened('gpt2') as folder: print(folder)"
    return _run("-c", where).lines[-1][1].strip()


def _timed(work: str, checkout: Path = _ROOT) -> float:
    return _run(_ROOT / "checks/timed_gpt2.py", work, checkout=checkout).speed()


def _llama(_: Path) -> None:
    """GPT-2 124M against llama.cpp in float32: one sample, and eight at once."""
    if not shutil.which("llama-completion"):
        print("not measured: llama.cpp's programs are not on the PATH")
        return
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()

    def run(program: str, model: str, flags: str) -> str:
        command = [program, "-m", model, "-t", str(threads), *flags.split()]
        done = subprocess.run(command, capture_output=True, check=True)
        return (done.stdout + done.stderr).decode(errors="replace")

    def one(model: str) -> float:
        flags = "-p Alan -n 120 --top-k 40 --top-p 1 --min-p 0 --ignore-eos -no-cnv --perf"
        said = run("llama-completion", model, flags)
        sampling = re.findall(r"sampling time = *([\d.]+) ms", said)[0]
        decoding, count = re.findall(r": +eval time = *([\d.]+) ms / *(\d+)", said)[0]
        return 1000 * int(count) / (float(decoding) + float(sampling))

    def eight(model: str) -> float:
        said = run(
            "llama-batched-bench", model, "-c 2048 -npp 8 -ntg 120 -npl 8 --output-format jsonl"
        )
        return float(re.findall(r'"speed_tg": ([\d.]+)', said)[0])

    with tempfile.TemporaryDirectory() as scratch:
        exact, small = f"{scratch}/f32.gguf", f"{scratch}/q8.gguf"
        _run(_ROOT / "checks/to_gguf.py", _gpt2_folder(), exact, python=sys.executable)
        _compare("one sample, tokens/s", lambda: _timed("one"), lambda: one(exact))
        _compare("eight samples, tokens/s", lambda: _timed("eight"), lambda: eight(exact))
        subprocess.run(["llama-quantize", exact, small, "Q8_0"], capture_output=True, check=True)
        print(f"the peer with 8-bit weights: one {one(small):.1f}, eight {eight(small):.1f}")


def _transformers(_: Path) -> None:
    """GPT-2 124M against transformers: a prompt of 520 tokens, scoring, and a fine-tuning step."""
    folder = _gpt2_folder()

    def theirs(work: str) -> float:
        return _peer(work, folder).speed()

    for work in "prompt", "score", "tune":
        _compare(f"{work}, tokens/s", partial(_timed, work), partial(theirs, work))


def _examples(_: Path, before: Path | None = None) -> None:
    """distilgpt2 on made-up messages of real lengths, against transformers or another checkout."""
    rng, words = random.Random(0), "the of and to you call now free see home".split()
    sizes = [math.exp(NormalDist(3.05, 0.6).inv_cdf(i / 160)) for i in range(1, 160)] + [261]

    def examples_a_second(run: _Result) -> float:
        """In the second and third pass. A width that is new in those is compiled on the clock."""
        second = {step: second for second, step in run.series(r"^step +(\d+)")}
        return 2 * len(sizes) / (second[60] - second[20])

    with tempfile.TemporaryDirectory() as scratch:
        path, val = Path(scratch, "messages.tsv"), Path(scratch, "val.tsv")
        texts = (" ".join(rng.choices(words, k=round(size))) for size in sizes)
        path.write_text("".join(f"{rng.choice(['yes', 'no'])}\t{text}\n" for text in texts))
        val.write_text("no\tcall\n")
        flags = "--batch-size 8 --steps 61 --log-every 20"
        ours = f"{flags} --init distilbert/distilgpt2 --template {{1}}:{{0}}"
        for _round in range(2):
            runs = {"ours": _ours(path, "--val", val, flags=ours)}
            if before:
                runs["before"] = _run(before / "jax_transformer.py", path, "--val", val, flags=ours)
            else:
                runs["peer"] = _peer("examples", path, flags=flags)
            speeds = list(map(examples_a_second, runs.values()))
            for (name, run), speed in zip(runs.items(), speeds, strict=True):
                print(
                    f"{name}: {speed:.1f} examples/s, {run.seconds:.0f} s, {run.gigabytes:.1f} GB"
                )
            print(f"ratio {speeds[0] / speeds[1]:.2f}", flush=True)


def _against(before: Path, text: Path) -> None:
    """Start-up, training steps, and GPT-2's sampling and scoring, against another checkout."""
    program = before / "jax_transformer.py"

    def start(flags: str) -> None:
        _compare(
            f"seconds, {flags}",
            lambda: _ours(flags=flags).seconds,
            lambda: _run(program, flags=flags).seconds,
            rounds=7,
        )

    start("--preset quick")
    start("sample gpt2 --tokens 8")

    def steps(flags: str) -> None:
        _compare(
            f"tokens/s, {flags}",
            lambda: _ours(text, flags=flags).speed(),
            lambda: _run(program, text, flags=flags).speed(),
        )

    steps("--steps 300 --log-every 20 --eval-tokens 2")
    steps("--n-layer 1 --n-ctx 1024 --batch-size 2 --steps 60 --log-every 5 --eval-tokens 2")
    for work in "one", "eight", "prompt", "score", "tune":
        _compare(f"GPT-2, {work}, tokens/s", partial(_timed, work), partial(_timed, work, before))


def _batches(text: Path) -> None:
    """The host's work for a step of the baby preset."""
    script = f"""
import timeit, jax, jax_transformer as jt, tpu_utils
jax.config.update("jax_num_cpu_devices", 8)
config, recipe, mesh = jt.Config(n_ctx=256), jt.Recipe(batch_size=64), tpu_utils.make_mesh()
corpus = jt.Corpus({str(text)!r}, jt.Tokenizer())
starts = lambda: jt.batch_starts(7, len(corpus), config, recipe)
make = lambda: jt.windows(config, corpus, starts())
send = lambda: tpu_utils.shard_rows(lambda b: jt.windows(config, corpus, b), starts(), mesh)
for name, work in ("making a batch", make), (f"and dealing it to {{mesh.size}} devices", send):
    print(f"{{name}}: {{sorted(timeit.repeat(work, number=1000, repeat=5))[2]:.2f}} ms")
"""
    print("".join(line for _, line in _run("-c", script).lines), end="")


def _growth(text: Path) -> None:
    """Ten times the training tokens, the text and the sampled tokens; and a warm cache."""
    with tempfile.TemporaryDirectory() as scratch:
        tenfold = Path(scratch, "tenfold.txt")
        tenfold.write_bytes(text.read_bytes() * 10)
        quick = "--preset quick --steps"
        for name, run in {
            "1,000 steps": _ours(text, flags=f"{quick} 1000", cache=scratch),
            "1,000 steps again, warm cache": _ours(text, flags=f"{quick} 1000", cache=scratch),
            "10,000 steps": _ours(text, flags=f"{quick} 10000"),
            "1,000 steps on ten times the text": _ours(tenfold, flags=f"{quick} 1000"),
            "sample gpt2, 40 tokens": _ours(
                flags="sample gpt2 --prompt The --temperature 0 --tokens 40"
            ),
            "sample gpt2, 400 tokens": _ours(
                flags="sample gpt2 --prompt The --temperature 0 --tokens 400"
            ),
        }.items():
            print(f"{name}: {run.seconds:.1f} s, {run.gigabytes:.2f} GB")


def _finetune(_: Path) -> None:
    """distilgpt2 on the bundled text, with the defaults."""
    run = _ours(flags="--init distilbert/distilgpt2")
    before = run.series(r"val_loss ([\d.]+)")[0][1]
    print(f"val_loss {before} to {run.val_loss()} in {run.seconds:.0f} s, {run.gigabytes:.1f} GB")


def _limits(text: Path) -> None:
    """What this CPU can do at most, and the tokenizer's speed."""
    script = f"""
import random, timeit, numpy as np, jax_transformer as jt
best = lambda work: min(timeit.repeat(work, number=1, repeat=8))
square, weights = np.ones((2048, 2048), "f"), np.ones((160_000, 768), "f")
print(f"float32 matmul: {{2 * 2048**3 / best(lambda: square @ square) / 1e9:.0f}} GFLOP/s")
print(f"memory: {{weights.nbytes / best(lambda: weights @ weights[0]) / 1e9:.1f}} GB/s")
word = "".join(random.Random(0).choices("etaoinshr", k=10**6))
for name, text in ("prose", open({str(text)!r}).read()), ("one long word", word):
    tokenizer = jt.load_tokenizer("gpt2")
    seconds = timeit.timeit(lambda: tokenizer.encode(text), number=1)
    print(f"tokenizer, {{name}}: {{len(text) / seconds / 1e6:.2f}} MB/s")
"""
    print("".join(line for _, line in _run("-c", script).lines), end="")


def _accelerator(text: Path) -> None:
    """The baby preset, and the 124M step against torch.compile. Far too slow for a CPU."""
    if _run("-c", "import jax; print(jax.default_backend())").lines[-1][1].strip() == "cpu":
        print("not measured: there is no accelerator")
        return
    baby = _ours(text, flags="--preset baby")
    print(f"baby: val_loss {baby.val_loss():.4f} in {baby.seconds:.1f} s")
    flags = f"{_GPT2_SHAPE} --batch-size 16 --steps 90 --log-every 10"
    _steps(text, flags, ours="--preset gpt2 --tokenizer gpt2", peer="--n-vocab 50304 --compile")


def _main() -> None:
    every = [_llama, _transformers, _limits, _recipes, _texts, _step, _compiled, _batches, _growth]
    every += [_finetune, _examples, _edits, _accelerator]
    rows = {row.__name__[1:]: row for row in every}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "rows", nargs="*", help="\n".join(f"{name}: {row.__doc__}" for name, row in rows.items())
    )
    parser.add_argument("--before", type=Path, help=_against.__doc__)
    flags = parser.parse_args()
    if not flags.text.is_file() or set(flags.rows) - set(rows):
        parser.error(f"give a text file, then any of: {', '.join(rows)}")
    if flags.before:
        rows["examples"] = update_wrapper(
            partial(_examples, before=flags.before.resolve()), _examples
        )
    if flags.before and not flags.rows:
        _against(flags.before.resolve(), flags.text.resolve())
    for name in flags.rows or ([] if flags.before else rows):
        print(f"# {name}: {rows[name].__doc__}", flush=True)
        rows[name](flags.text.resolve())


if __name__ == "__main__":
    _main()
