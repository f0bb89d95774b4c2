"""Finding a model: in a folder, in a cache, or on the Hugging Face hub."""

import http.client
import os
import re
import shutil
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tpu_utils import UserError, require

from ..system.console import progress
from ..system.files import DamagedFile
from ..system.joining import user_cache
from .config_file import read_shape

WEIGHTS = "model.safetensors"
TOKENIZER_FILES = """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json merges.txt""".split()
_OWNERS = {"distilgpt2": "distilbert"} | {  # of the models that also answer to a bare name
    f"gpt2{size}": "openai-community" for size in ("", "-medium", "-large", "-xl")
}
_PAUSES = 1, 3  # seconds before the second and the third attempt
_CHUNK = 2**18
_LAST = "config.json", WEIGHTS  # where one of these is, the tokenizer is too


def _home() -> Path:
    return Path(os.getenv("HF_HOME") or user_cache() / "huggingface").expanduser()


def _our_cache(name: str) -> Path:
    return _home() / "jax_transformer" / name.replace("/", "--")


def _in_standard_cache(name: str, needed: str) -> Path | None:
    """The folder in which transformers and its kin keep the model, if it has all that we need."""
    cache = Path(os.getenv("HF_HUB_CACHE") or _home() / "hub").expanduser()
    bare = name.split("/")[-1]
    aliases = [bare, f"{_OWNERS[bare]}/{bare}"] if bare in _OWNERS else []
    for alias in aliases if name in aliases else [name]:
        repository = cache / f"models--{alias.replace('/', '--')}"
        with suppress(OSError, ValueError):
            folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
            files = {path.name for path in folder.iterdir() if path.exists()}
            has_tokenizer = "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files
            has_needed = needed in files or f"{needed}.index.json" in files  # whole, or in shards
            if has_tokenizer and has_needed and "config.json" in files:
                return folder
    return None


def _fetch_once(name: str, path: Path) -> None:
    endpoint = os.getenv("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/{name}/resolve/main/{path.name}"
    with urllib.request.urlopen(url, timeout=60) as response, open(path, "wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        print(f"downloading {name}: {path.name}, {size:,} bytes", file=sys.stderr)
        chunks = iter(partial(response.read, _CHUNK), b"")
        file.writelines(progress("downloading", chunks, size / _CHUNK))
        if file.tell() < size:
            raise OSError("it was cut short")


def _fetch(name: str, path: Path) -> None:
    """Fetch the model's file `path.name`, trying again where the trouble may pass."""
    for pause in *_PAUSES, 0:
        try:
            return _fetch_once(name, path)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == 404 and path.name in TOKENIZER_FILES:
                return None  # no model has them all
            if error.code == 401:
                raise OSError("401: no model has that name, or it is private or gated") from None
            if not pause or (error.code < 500 and error.code not in (408, 429)):
                raise OSError(f"{path.name}: {error}") from None
        except (OSError, http.client.HTTPException) as error:
            if not pause:
                raise OSError(f"{path.name}: {error}") from None
        time.sleep(pause)


def _download(name: str, needed: str, folder: Path, any_kind: bool) -> None:
    """Nothing is kept unless all came."""
    if os.getenv("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise OSError("HF_HUB_OFFLINE is set")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            is_new = not (folder / "config.json").exists()  # or all but the weights are here
            if is_new:
                _fetch(name, Path(scratch, "config.json"))
            if not any_kind:  # refuse another model before gigabytes come
                read_shape(Path(scratch) if is_new else folder, name)
            for file in TOKENIZER_FILES * is_new + [WEIGHTS] * (needed == WEIGHTS):
                _fetch(name, Path(scratch, file))
            for path in sorted(sorted(Path(scratch).iterdir()), key=lambda p: p.name in _LAST):
                os.replace(path, folder / path.name)
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is empty
    if needed == WEIGHTS:  # all is here now, so other attempts, killed or not, are of no use
        for leftover in folder.glob("tmp*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _find(model: str | Path, needed: str, any_kind: bool) -> Path:
    name, path = str(model), Path(model)
    if path.is_dir():
        return path
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and not Path(path.parts[0]).exists()
    require(is_name, f"{name} is not a folder: give a model's folder, or a name such as gpt2")
    folder = _our_cache(name)
    if (folder / needed).exists():
        return folder
    if standard := _in_standard_cache(name, needed):
        return standard
    try:
        _download(name, needed, folder, any_kind)
    except OSError as error:
        problem = f"{name} is not a folder, and its download failed ({error})"
        remedy = "check the name, or put the model's files in a folder and give that"
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "this Python does not trust the server, as when it has no certificates"
            remedy += "; on a Mac, run Install Certificates.command in /Applications/Python 3.x"
        require((folder / needed).exists(), f"{problem}: {remedy}")  # another process may have it
    return folder


@contextmanager
def opened(model: str | Path, needed: str = WEIGHTS, any_kind: bool = False) -> Iterator[Path]:
    """The folder of `model`. A Hugging Face name is downloaded once, as far as the file `needed`.

    A download of ours that the block finds damaged is dropped, or it would stay so for good.
    """
    ours = folder = _our_cache(str(model))
    try:
        folder = _find(model, needed, any_kind)
        yield folder
    except DamagedFile as error:
        if folder != ours:
            raise
        shutil.rmtree(ours, ignore_errors=True)
        raise UserError(f"{error.problem}: that download is now dropped, so try again") from None
