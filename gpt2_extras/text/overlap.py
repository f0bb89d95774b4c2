"""Whether the validation text is in the training text too."""

import numpy as np

from .corpus import Corpus
from .text_files import CHUNK

_PASSAGES = 1000  # sought from the validation text, evenly spread
_PIECES = 512  # searched of the training text, at most: all of it up to 134M tokens
CLEAR_SHARE = 0.05


def _hashes(ids: np.ndarray, length: int) -> np.ndarray:
    """One for each passage of `length` ids, a power of two. It wraps around at 2**64."""
    hashes, width = ids.astype(np.uint64), 1
    while width < length:  # join the hashes of two halves
        left = hashes[..., :-width] * np.uint64(0x9E3779B97F4A7C15 + 2 * width)
        hashes, width = (left ^ (left >> np.uint64(29))) + hashes[..., width:], 2 * width
    return hashes


def shared_part(train: Corpus, val: Corpus) -> float:
    """The share of the passages of `val` that are in `train` too, as when a file was copied."""
    length = 32 if train.tokenizer.ranks else 128  # about 25 words
    if len(val) < length:
        return 0.0
    starts = np.linspace(0, len(val) - length, min(_PASSAGES, len(val) // length)).astype(np.int64)
    sought = _hashes(np.asarray(val[starts[:, None] + np.arange(length)]), length)[:, 0]
    found, may_be_sought = np.zeros(len(sought), bool), np.zeros(2**20, bool)
    may_be_sought[(sought % 2**20).astype(np.intp)] = True
    for start in range(0, len(train) - length + 1, max(CHUNK, len(train) // _PIECES)):
        hashes = _hashes(train.read(start, start + CHUNK + length - 1), length)
        found |= np.isin(sought, hashes[may_be_sought[(hashes % 2**20).astype(np.intp)]])
    return float(found.mean())


def leak_warning(share: float, what: str) -> str:
    """Empty unless `share` is more than texts of one kind have in common."""
    problem = f"{share:.0%} of the validation {what} found in training too"
    return f"{problem}, so val_loss is too good" if share >= CLEAR_SHARE else ""
