"""A tokenizer's files in a Hugging Face folder."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from tpu_utils import require

from ..system.files import DamagedFile, Pieces, read_json, reading
from ..text.tokenizer import ALPHABET, END_OF_TEXT, Tokenizer
from . import hub
from .safetensors import read_notes

# Any of these, turned on, would give other ids than ours.
_UNSUPPORTED = """normalizer add_prefix_space add_bos_token add_eos_token special_tokens lstrip
    rstrip single_word dropout continuing_subword_prefix end_of_word_suffix ignore_merges
    split_special_tokens cls""".split()
_IF_NO_END = f"if it has none, train it again with special_tokens=[{END_OF_TEXT!r}]"
_LISTS_OF_ROLES = "additional_special_tokens", "extra_special_tokens"
_RARE_BYTES = [*range(9), *range(14, 32), 192, 193, *range(241, 256)]  # these may have no token
_DIGITS = {"type": "Digits", "individual_digits": True}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def checksum(tokenizer: Tokenizer) -> str:
    """Of the merges and the ids that they lead to. Adding a special token does not change it."""
    tokens = [*ALPHABET, *map("".join, tokenizer.ranks)]
    ids = [tokenizer.vocab.get(token) for token in tokens]
    text = json.dumps([list(tokenizer.ranks), ids])
    return str(zlib.crc32(text.encode(), tokenizer.lone_digits))


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_vocab_and_merges(folder: Path) -> dict[str, Any]:
    vocab = read_json(folder / "vocab.json")
    with reading(folder / "merges.txt"):
        text = (folder / "merges.txt").read_text("utf-8-sig")
    return {"vocab": vocab, "merges": re.findall("(?m)^(?!#version).+", text)}


def _content(token: Any) -> Any:
    """Special tokens are written as texts or as {"content": text}, alone or in collections."""
    if isinstance(token, dict):
        return token.get("content") or {name: _content(one) for name, one in token.items()}
    return list(map(_content, token)) if isinstance(token, list) else token


def _roles(options: dict[str, Any], known: set[str], folder: Path) -> dict[str, Any]:
    """The special tokens, as transformers would see them."""
    usual = END_OF_TEXT if END_OF_TEXT in known else None
    is_gpt2s = (options.get("tokenizer_class") or "GPT2").startswith("GPT2")
    roles: dict[str, Any] = dict.fromkeys(["bos_token", "unk_token"], usual if is_gpt2s else None)
    for name, token in options.items():
        if name in _LISTS_OF_ROLES or (name.endswith("_token") and not isinstance(token, bool)):
            roles[name] = _content(token)
    roles["eos_token"] = roles.get("eos_token") or usual or ("</s>" if "</s>" in known else None)
    remedy = f'put {{"eos_token": "THE TOKEN"}} in {folder / "tokenizer_config.json"}'
    require(
        roles["eos_token"],
        f"the tokenizer does not say which token ends a text: {remedy}; {_IF_NO_END}",
    )
    return roles


def _texts_in(role: Any) -> list[str]:
    if isinstance(role, dict):
        return list(role.values())
    return role if isinstance(role, list) else [role] if role else []


def _has_lost_merges(tokenizer: Tokenizer) -> bool:
    """Ids follow the order of the merges. Is there one among them that no merge leads to?"""
    vocab = tokenizer.vocab
    made = {*ALPHABET, *map("".join, tokenizer.ranks)} & set(vocab)
    ids = [vocab[token] for token in made]
    span = range(min(ids), max(ids) + 2)
    orphans = [token for token in set(vocab) - made - set(tokenizer.added) if vocab[token] in span]
    return any(t[:i] in made and t[i:] in made for t in orphans for i in range(1, len(t)))


def _require_whole(tokenizer: Tokenizer, source: Path) -> None:
    """merges.txt has no mark at its end, so a cut one would load, and give other ids."""
    weights = source.parent / hub.WEIGHTS
    saved = None
    if weights.exists() and weights.stat().st_size > 1024:  # a pointer to them says nothing
        saved = read_notes(weights).get("tokenizer_crc32")
    if saved and saved != checksum(tokenizer):
        raise DamagedFile(source, "its merges or their ids are not those saved with the weights")
    if not saved and source.name == "merges.txt" and _has_lost_merges(tokenizer):
        raise DamagedFile(source, "it lacks merges that vocab.json has tokens for")


def read_tokenizer(folder: Path, model: str | Path) -> Tokenizer:
    """The tokenizer in `folder`, which the user knows as `model`."""
    refusal = f"the tokenizer of {model} does not work as GPT-2's does"
    whole = _read_optional(folder / "tokenizer.json")
    options = _read_optional(folder / "tokenizer_config.json")
    options |= _read_optional(folder / "special_tokens_map.json")
    added = _read_optional(folder / "added_tokens.json")
    remedy = "copy tokenizer.json, or vocab.json and merges.txt, into its folder"
    require(whole or (folder / "vocab.json").exists(), f"{model} has no tokenizer: {remedy}")
    source = folder / ("tokenizer.json" if whole else "merges.txt")
    with reading(source):
        bpe = whole.get("model") or _read_vocab_and_merges(folder)
        split = whole.get("pre_tokenizer", {"type": "ByteLevel"}) or {}
        if lone_digits := split.get("pretokenizers", [])[:-1] == [_DIGITS]:
            split = split["pretokenizers"][-1]
        kind = bpe.get("type", "BPE"), split.get("type"), split.get("use_regex", True)
        require(kind == ("BPE", "ByteLevel", True), f"{refusal}: it is not byte-level BPE")

        extra = [{**t, "id": int(i)} for i, t in options.get("added_tokens_decoder", {}).items()]
        extra += whole.get("added_tokens", [])
        after = (whole.get("post_processor") or {}) | {"add_prefix_space": False}  # harmless there
        for part in whole, options, bpe, split, after, *extra:
            used = [key for key in _UNSUPPORTED if part.get(key)]
            require(not used, f"{refusal}: it uses {used}")

        vocab = bpe["vocab"]
        added |= {token["content"]: token["id"] for token in extra}
        roles = _roles(options, {*vocab, *added}, folder)
        special = [END_OF_TEXT, *(text for role in roles.values() for text in _texts_in(role))]
        added = {text: vocab[text] for text in special if text in vocab} | added
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in bpe["merges"]]
        needed = set(ALPHABET) - {ALPHABET[byte] for byte in _RARE_BYTES if merges}
        has_end = roles["eos_token"] in {*vocab, *added}
        require(has_end, f"{refusal}: it lacks its end token, {roles['eos_token']!r}; {_IF_NO_END}")
        missing = {*needed, *map("".join, merges)} - {*vocab, *added}
        require(not missing, f"{refusal}: it lacks tokens such as {sorted(missing)[:3]}")
        tokenizer = Tokenizer(vocab, merges, added, roles["eos_token"], roles, lone_digits)
    _require_whole(tokenizer, source)
    return tokenizer


def load_tokenizer(model: str | Path) -> Tokenizer:
    """The tokenizer of a model, given its folder or its Hugging Face name."""
    with hub.opened(model, "config.json", any_kind=True) as folder:
        return read_tokenizer(folder, model)


def tokenizer_files(tokenizer: Tokenizer, n_ctx: int) -> dict[str, Pieces]:
    special = {text for role in tokenizer.roles.values() for text in _texts_in(role)}
    added = {i: {"content": t, "special": t in special} for t, i in sorted(tokenizer.added.items())}
    options = {"added_tokens_decoder": added, "model_max_length": n_ctx, **tokenizer.roles}
    merges, files = list(map(" ".join, tokenizer.ranks)), dict[str, Pieces]()
    if tokenizer.lone_digits:  # only tokenizer.json can say so
        options["tokenizer_class"] = "PreTrainedTokenizerFast"
        whole: Any = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [_DIGITS, _BYTES]}}
        whole |= {"model": {"type": "BPE", "vocab": tokenizer.vocab, "merges": merges}}
        plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        whole["added_tokens"] = [{"id": i, **added[i], **plain} for i in sorted(added)]
        files["tokenizer.json"] = [json.dumps(whole | {"decoder": _BYTES})]
    return files | {
        "tokenizer_config.json": [json.dumps(options, indent=1, sort_keys=True)],
        "vocab.json": [json.dumps(tokenizer.vocab)],
        "merges.txt": ["#version: 0.2\n", *(f"{merge}\n" for merge in merges)],
    }
