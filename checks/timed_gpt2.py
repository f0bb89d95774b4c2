"""Our side of benchmark.py's work on GPT-2 124M. Each prints its steady speed in tokens a second.

The lesson is the one on the PYTHONPATH, so an earlier release can be timed too.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_transformer as jt

_PLAYS = Path(__file__).resolve().parent.parent / "data/shakespeare.txt"


def _work(name: str) -> tuple[Iterator[Any], int]:
    """Something that yields after each piece of the work, and the tokens in a piece."""
    config, variables, tokenizer = jt.load_model("gpt2")
    ids: Any = np.array(tokenizer.encode(_PLAYS.read_text()[5000:25000]))
    if name == "one":
        return jt.generate(config, variables, ids[:8], tokens=120, top_k=40), 1
    if name == "eight":
        return jt.generate(config, variables, ids[:8], tokens=120, top_k=40, samples=8), 8
    if name == "prompt":
        return (next(jt.generate(config, variables, ids[:520])) for _ in range(7)), 520
    if name == "score":
        return (jt.evaluate(config, variables, ids[:1025]) for _ in range(7)), 1024
    updates = jt.train(
        config, jt.Recipe(steps=6, batch_size=1), ids, state=jt.init_state(variables)
    )
    return map(jax.block_until_ready, updates), 1024


def pieces_a_second(pieces: Iterable[Any]) -> float:
    """Without the first two, which compile."""
    times = [time.monotonic() for _ in pieces][1:]
    return 1 / float(np.median(np.diff(times)))


if __name__ == "__main__":
    pieces, tokens = _work(sys.argv[1])
    print(f"{tokens * pieces_a_second(pieces):.1f} tokens/s")
