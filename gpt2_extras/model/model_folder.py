"""A model is a Hugging Face GPT-2 folder, whether OpenAI trained it or we did."""

import copy
import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from tpu_utils import UserError, require

from .. import Config, Lesson, Variables
from ..system.files import Pieces, read_json, reading, require_same, write_files
from ..text.tokenizer import Tokenizer
from . import config_file, hub, likeness
from .hub import WEIGHTS
from .run_note import read_run_note
from .safetensors import pack_tensors, read_notes, read_tensors
from .vocabulary import checksum, read_tokenizer, tokenizer_files

_USELESS = re.compile(r".*\.attn\.(masked_)?bias|multiple_choice_head\..*")  # masks, and a 2nd head
_PREFIX = re.compile(r"^(_orig_mod\.)?(transformer\.)?")  # the first is from torch.compile
_HEAD = "lm_head.weight"
_GPT2S_MATRIX = re.compile(r"(wte|h\.\d+\.(attn|mlp)\.c_(attn|fc|proj))\.weight")


def read_config(lesson: Lesson, folder: Path, model: str | Path) -> Config:
    """config.json. Weights that we saved repeat it, since no shape would betray a wrong n_head."""
    found = config_file.read_shape(folder, model)
    config_file.require_fields(found, [lesson.Config], model)
    with reading(folder / WEIGHTS):
        trained = json.loads(read_notes(folder / WEIGHTS).get("config", "null"))
    if not trained and (run := read_run_note(folder / WEIGHTS)):  # its settings say the same
        config_file.require_fields(run.settings, [lesson.Config, lesson.Recipe], model)
        own = config_file.well_typed([lesson.Config], run.settings)
        trained = config_file.model_fields(lesson.Config(**own))
        found = trained | found
    trained = config_file.from_json(trained or found)
    problem = f"{folder / 'config.json'} has changed since the weights were saved"
    require_same(problem, trained, found, "; change it back")
    odd = sorted(set(found) - set(config_file.well_typed([lesson.Config], found)))
    require(not odd, f"{folder / 'config.json'} has the wrong kind of value for {odd}: mend it")
    return lesson.Config(**found)


def doubts(lesson: Lesson, config: Config, folder: Path, training: bool = False) -> list[str]:
    """Warnings of the ways in which this lesson's model is not the one that the run trained."""
    weights = folder / WEIGHTS
    found = []
    if run := read_run_note(weights):
        found += [f"{folder} can see its targets, so its scores mean nothing"] * run.peeks
        for name, value in config_file.model_fields(config).items():
            if name not in run.settings and name not in config_file.SHAPE:
                found.append(f"{folder} was trained without {name}, whose default is {value!r}")
    return [*found, *filter(None, [likeness.difference(lesson, config, weights, training)])]


def _read_weights(folder: Path, model: str | Path) -> Variables:
    """One file, or else the shards that the index names. Those of older saves may lie there too."""
    index = folder / f"{WEIGHTS}.index.json"
    if (folder / WEIGHTS).exists():
        return read_tensors(folder / WEIGHTS)
    if index.exists():
        with reading(index):
            homes = {name: Path(file).name for name, file in read_json(index)["weight_map"].items()}
            shards = {file: read_tensors(folder / file) for file in set(homes.values())}
            return {name: shards[file][name] for name, file in homes.items()}
    files = sorted(folder.glob("model-*.safetensors"))
    require(files, f"{model} has no {WEIGHTS}: if it has a .bin, save it again with transformers")
    tensors = [item for path in files for item in read_tensors(path).items()]
    problem = f"{model} holds shards of several saves, and no {index.name}: remove the old ones"
    require(len(dict(tensors)) == len(tensors), problem)
    return dict(tensors)


def load_weights(model: str | Path) -> dict[str, np.ndarray]:
    """The arrays of any safetensors model or file, with their own names and dtypes."""
    if Path(model).is_file():
        return read_tensors(Path(model))
    with hub.opened(model, any_kind=True) as folder:
        return _read_weights(folder, model)


def _read_variables(
    lesson: Lesson, config: Config, folder: Path, model: str | Path, may_lack: bool
) -> Variables:
    found = {_PREFIX.sub("", p): A for p, A in _read_weights(folder, model).items()}
    require(config.n_layer <= len(found), f"{model} has fewer layers than config.json says")
    wanted = lesson.variable_shapes(config)
    if _HEAD not in wanted:
        tied = read_json(folder / "config.json").get("tie_word_embeddings", True)
        require(tied, f"{model} is not GPT-2: its tie_word_embeddings is {tied}")
        if _HEAD in found:  # a second name for the embedding
            head = found.pop(_HEAD)
            found.setdefault("wte.weight", head)
            same = np.array_equal(head, found["wte.weight"])
            require(same, f"{model} is not GPT-2: lm_head differs from wte")
    if may_lack:  # but without one of GPT-2's own matrices, it is damaged
        wanted = {p: s for p, s in wanted.items() if p in found or _GPT2S_MATRIX.fullmatch(p)}
    shapes = {p: A.shape for p, A in found.items() if p in wanted or not _USELESS.fullmatch(p)}
    problem = f"{model} does not hold the variables that this file makes of its config.json"
    require_same(problem, wanted, shapes)
    return {path: found.pop(path).astype(np.float32, copy=False) for path in wanted}


def fit_tokenizer(tokenizer: Tokenizer, config: Config, model: str | Path) -> Tokenizer:
    """People add a pad token and no row for it. That does no harm until a text holds it."""
    ordinary = set(tokenizer.vocab.values()) - set(tokenizer.added.values())
    fits = max(*ordinary, tokenizer.end) < config.n_vocab
    require(fits, f"{model} has fewer embeddings than tokens")
    tokenizer.n_vocab = min(tokenizer.n_vocab, config.n_vocab)
    return tokenizer


def read_model(
    lesson: Lesson, model: str | Path, tell: Callable[[str], None], may_lack: bool = False
) -> tuple[Config, Variables, Tokenizer]:
    """As `load_model`, but the variables stay in NumPy, and `tell` is given any warnings."""
    with hub.opened(model) as folder:
        config = read_config(lesson, folder, model)
        tokenizer = fit_tokenizer(read_tokenizer(folder, model), config, model)
        variables = _read_variables(lesson, config, folder, model, may_lack)
        for doubt in doubts(lesson, config, folder):
            tell(doubt)
    return config, variables, tokenizer


def load_model(lesson: Lesson, model: str | Path) -> tuple[Config, Variables, Tokenizer]:
    """A model's config, variables and tokenizer, given its folder or its Hugging Face name."""
    config, variables, tokenizer = read_model(lesson, model, warnings.warn)
    return config, move_to_device(variables), tokenizer


def move_to_device(variables: Variables) -> Variables:
    for path, W in variables.items():  # one at a time, so that memory holds them only once
        variables[path] = jax.device_put(W)
    return variables


def model_files(
    config: Config, variables: Variables, tokenizer: Tokenizer, **more: dict
) -> dict[str, Pieces]:
    """The files of a model's folder, with the weights last."""
    more["config"] = config_file.model_fields(config)
    notes = {name: json.dumps(note) for name, note in more.items()}
    notes["tokenizer_crc32"] = checksum(tokenizer)
    weights = {path: np.asarray(W, np.float32) for path, W in variables.items()}
    return {
        **config_file.as_files(config, tokenizer, tied=_HEAD not in variables),
        **tokenizer_files(tokenizer, config.n_ctx),
        WEIGHTS: pack_tensors(weights, **notes),
    }


def save_model(
    lesson: Lesson, path: str | Path, config: Config, variables: Variables, tokenizer: Tokenizer
) -> None:
    """Write a folder that `load_model` and transformers both open."""
    is_own = type(config) is lesson.Config  # only its own lesson knows what it should have
    notes = {"lesson": likeness.likeness_of(lesson, config)._asdict()} if is_own else {}
    files = model_files(config, variables, tokenizer, **notes)
    others = {file.name for file in Path(path).glob("[!.]*") if file.suffix != ".tmp"}
    if "crc32" in read_notes(Path(path, WEIGHTS)):  # we saved a model here before
        others -= set(files)
    require(not others, f"{path} holds other files, {sorted(others)[:3]}: save to a new folder")
    write_files(Path(path), files)
    try:
        shapes = {name: np.shape(W) for name, W in variables.items()}
        if is_own:
            wanted = lesson.variable_shapes(config)
            require_same("the variables do not fit the config", wanted, shapes)
        fit_tokenizer(copy.copy(tokenizer), config, "it")
    except UserError as error:
        remedy = "mend the config, and save again"
        warnings.warn(f"{path} is saved, but will not load: {error}; {remedy}", stacklevel=3)
