"""What a run is to do. Presets, edited defaults, a save and the flags become one typed `Plan`."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from tpu_utils import UserError, require

from .. import Config, Lesson, Recipe
from ..model import config_file, hub, model_folder
from ..model.vocabulary import load_tokenizer
from ..system.chips import count_weights
from ..system.debugger import wants_nans
from ..system.files import require_same
from ..text.corpus import listed
from ..text.examples import Template, fields_of
from ..text.sets import Sources, choose_sources, having, require_outside
from ..text.tokenizer import Tokenizer
from .first_command import FirstCommand, command_line, spelling, this_command
from .presets import FITTINGS, FOR_EXAMPLES, PRESETS, edited_defaults
from .saved import Saved

Flags = dict[str, Any]  # only those that were given
FOR_THIS_MACHINE = "dtype", "accumulate", "remat", "shard_adam"  # a save's values are not kept
_FOR_THIS_TIME = "remat", "shard_adam"  # nor the first command's
ANOTHER = "for a new run, name another --out"
Encoding = Annotated[str, "of text files; default: UTF-8, or as a byte order mark says"]
TemplateFlag = Annotated[str, r'make an example of each record, as in "Q: {q}\nA: {a}"']
Debug = Annotated[bool, "let pdb see real numbers, at every step"]


@dataclass(frozen=True)
class Options:
    """Where a run starts, what it writes and what it shows."""

    preset: Annotated[str, "quick, small (the default), baby, gpt2, fineweb, finetune"] = "small"
    init: Annotated[str, "MODEL to fine-tune"] = ""
    tokenizer: Annotated[str, "MODEL whose vocabulary to train with, instead of bytes"] = ""
    val: Annotated[tuple, "TEXT to validate on, instead of the last tenth; repeatable"] = ()
    template: TemplateFlag = ""
    encoding: Encoding = ""
    out: Annotated[str, "folder to save to and resume from; default: a new one in runs/"] = ""
    log_every: Annotated[int, "steps between lines of the log; 0 is only the last"] = 100
    eval_every: Annotated[int, "steps between validations"] = 1000
    eval_tokens: Annotated[int, "most tokens to validate on; 0 is all"] = 2**18
    save_every: Annotated[int, "steps between saves"] = 500
    debug: Debug = False
    profile: Annotated[str, "folder for a trace of a few steps"] = ""

    def __post_init__(self) -> None:
        require("://" not in self.out + self.profile, "a folder cannot be a URL: mount the bucket")
        if self.template:
            Template(self.template)  # if it is wrong, say so before a model is fetched


@dataclass(frozen=True)
class Fitting:
    """How far the settings may be fitted to the machine and the text."""

    fixed: frozenset[str] = frozenset()  # the names of those that must stay as they are
    passes: int = sys.maxsize  # over the text, at most: a short one would be learnt by heart
    micro_tokens: int = 0  # in an accelerator's micro-batch, at most; 0 is no limit
    each_once: bool = False  # read whole windows, each once a pass, and not `batch_starts`


@dataclass(frozen=True)
class Plan:
    """A training command, as typed settings."""

    config: Config
    recipe: Recipe
    options: Options
    fitting: Fitting
    texts: Sequence[str]  # as they were named
    sources: Sources
    tokenizer: Tokenizer
    vocabulary: str  # the model that the tokenizer is from; none for bytes
    edits: dict[str, tuple[Any, str]]  # each edited default, and what may have overridden it
    command: FirstCommand  # the one that began the run
    width: int = 0  # of the longest row, which `fit` sets: examples may need less than the context

    @property
    def out(self) -> Path:
        return Path(self.options.out)

    @property
    def room(self) -> int:
        """The longest example to take. A context that nobody has chosen grows to fit it."""
        is_chosen = "n_ctx" in self.fitting.fixed or self.options.init
        return self.config.n_ctx if is_chosen else max(self.config.n_ctx, 1024)

    @property
    def is_debugged(self) -> bool:
        return self.options.debug or wants_nans()


def fill(kind: Any, *sources: Flags) -> Any:
    """The dataclass `kind`, with each field from the last source that has it. Errors name flags."""
    names = [field.name for field in fields(kind)]
    own = {name: source[name] for source in sources for name in names if name in source}
    try:
        return kind(**config_file.from_json(own))
    except UserError as error:
        as_a_word = rf"(?<![\w-])({'|'.join(names)})\b"
        raise UserError(re.sub(as_a_word, lambda name: spelling(name[0]), str(error))) from None


def _preset_name(flags: Flags) -> str:
    return flags.get("preset", "finetune" if flags.get("init") else "small")


def _sources(lesson: Lesson, flags: Flags, saved: Saved | None) -> dict[str, Flags]:
    """Where settings come from, and what each source sets. A later one beats an earlier one.

    A resumed run keeps its flags and settings, so a preset that has changed since does not matter.
    """
    first = saved.command.flags if saved and saved.command else {}
    kept = {}
    if saved and flags.get("preset") in (None, _preset_name(first)):  # another is another recipe
        kept = {k: v for k, v in saved.note.settings.items() if k not in FOR_THIS_MACHINE}
        was_cut = "warmup" not in first and kept["warmup"] == kept["steps"] // 4
        if was_cut and flags.get("steps", kept["steps"]) != kept["steps"]:
            del kept["warmup"]  # it was fitted to the old number of steps
        flags = {k: kept.get(k, v) for k, v in first.items() if k not in _FOR_THIS_TIME} | flags
    name = _preset_name(flags)
    require(name in PRESETS, f"--preset must be one of {', '.join(PRESETS)}")
    require(name != "finetune" or flags.get("init") or saved, "--preset finetune needs --init")
    changes = FOR_EXAMPLES.get(name, {}) if flags.get("template") else {}
    preset = {f"--preset {name}": PRESETS[name] | changes | {"preset": name}}
    edits = {"an edit": edited_defaults(lesson)}
    usual = edits | preset if "preset" in flags else preset | edits
    return usual | {"the saved run": kept, "a flag": flags}


def _require_same_start(flags: Flags, saved: Saved) -> None:
    """The weights and the tokenizer come from the save, so a flag can only repeat their origin."""
    out, first = Path(flags["out"]), saved.command
    for name in "init", "tokenizer":
        if given := flags.get(name):
            was = first.flags.get(name, "") if first else given
            home = out / first.directory if first else out
            is_same = was and (given == was or Path(given).resolve() == (home / was).resolve())
            problem = f"{out} holds a run that did not begin with {spelling(name)} {given}"
            require(is_same and Path(given).resolve() != out.resolve(), f"{problem}: {ANOTHER}")
    was = saved.note.settings.get("init_std")
    require(flags.get("init_std", was) == was, f"{out} began with --init-std {was}: {ANOTHER}")


def _fixed(origins: dict[str, str]) -> frozenset[str]:
    """The settings that were chosen, and so are not fitted. Only a flag pins the batch size."""
    pinned = {"a flag": set(origins), "an edit": set(origins) - {"batch_size"}}
    pinned |= {"the saved run": {"steps", "warmup", "n_ctx"}}
    return frozenset(name for name, origin in origins.items() if name in pinned.get(origin, ()))


def _shape_of_init(lesson: Lesson, init: str, edits: Flags, flags: Flags) -> Flags:
    """A flag may shorten its context, or lengthen it unless a variable's shape then says no."""
    with hub.opened(init, "config.json") as folder:
        shape = config_file.model_fields(model_folder.read_config(lesson, folder, init))
    shape["n_ctx"] = flags.get("n_ctx") or min(shape["n_ctx"], edits.get("n_ctx", 2**16))
    fixed = {name: shape[name] for name in config_file.SHAPE}
    asked = {name: flags.get(name, size) for name, size in fixed.items()}
    require_same(f"flags cannot change the shape of {init}", asked, fixed)
    return shape | flags


def _tokenizer(options: Options, sources: Sources) -> tuple[Tokenizer, str]:
    """The tokenizer, and the model that it is from."""
    if name := options.init or options.tokenizer:
        return load_tokenizer(name), name
    if not sources.token_files():
        return Tokenizer(), ""
    try:
        return load_tokenizer("gpt2"), "gpt2"
    except UserError as error:
        files = listed(sources.token_files())
        raise UserError(f"{files} is taken to hold GPT-2's ids, but {error}") from None


def _require_within_limits(config: Config, recipe: Recipe) -> None:
    """Each limit is several times what any GPT-2 needs. Past them lie hours of waiting."""
    weights = count_weights(config)
    model = f"its {weights:,} weights would need {16 * weights / 1e9:,.0f} GB to train"
    require(config.n_layer <= 1024, f"--n-layer must be at most 1,024, not {config.n_layer:,}")
    require(config.n_ctx <= 2**16, f"--n-ctx must be at most 65,536, not {config.n_ctx:,}")
    too_large = "lower --n-embd or --n-layer"
    require(weights <= 2 * 10**10, f"the limit is 20 billion weights, and {model}: {too_large}")
    tokens = max(recipe.batch_size, recipe.accumulate) * config.n_ctx
    batch = f"{tokens:,} would need {8 * tokens / 1e9:,.1f} GB for their ids alone"
    remedy = "lower --batch-size or --accumulate"
    require(tokens <= 2**26, f"the limit is {2**26:,} tokens a step, and {batch}: {remedy}")


def _require_no_doubt(lesson: Lesson, texts: Sequence[str], flags: Flags, files: Sources) -> None:
    if not files.doubtful:
        return
    train, val = ([str(s.path) for s in having(files.by_name, role)] for role in ("train", "val"))
    alone = command_line(lesson, train, {"val": val} | flags)
    too = command_line(lesson, [*texts, *(str(source.path) for source in files.doubtful)], flags)
    raise UserError(
        f"some files are named as a set, and {listed(files.doubtful)} may or may not be meant for "
        f"training. If not, run `{alone}`. If so, run `{too}`"
    )


def make_plan(
    lesson: Lesson, flags: Flags, texts: Sequence[str] = (), saved: Saved | None = None
) -> Plan:
    """The plan of a training command, before it is fitted to the devices and the text.

    A run that was `saved` has its shape and tokenizer from its folder, and needs no other model.
    """
    sources = _sources(lesson, flags, saved)
    origins = {name: origin for origin, source in sources.items() for name in source}
    options, recipe = (fill(kind, *sources.values()) for kind in (Options, lesson.Recipe))
    out, shape = Path(options.out), {}
    require_outside(out, [*texts, *options.val])
    files = choose_sources(texts, options.val, fields_of(options.template), options.encoding)
    if not saved:  # a saved run's fingerprints settle it
        _require_no_doubt(lesson, texts, flags, files)
    if saved:
        _require_same_start(flags, saved)
        names = config_file.SHAPE if options.init else ["n_vocab"]  # no preset changes these
        shape = {name: saved.note.settings[name] for name in names if name not in flags}
    elif options.init:
        require("tokenizer" not in flags, "--init has its own tokenizer: drop --tokenizer")
        shape = _shape_of_init(lesson, options.init, sources["an edit"], flags)
        origins |= {name: "--init" for name in config_file.SHAPE if name not in flags}
    config = fill(lesson.Config, *sources.values(), shape)
    _require_within_limits(config, recipe)

    fitting = Fitting(_fixed(origins), **FITTINGS[options.preset])
    command = this_command(list(texts), flags, out)
    if saved:
        tokenizer, vocabulary = saved.tokenizer, options.out if saved.tokenizer.ranks else ""
        fitting = replace(fitting, each_once=saved.note.each_once)
        command = saved.command or command
    else:
        tokenizer, vocabulary = _tokenizer(options, files)
    if saved or options.init:
        model_folder.fit_tokenizer(tokenizer, config, vocabulary or out)
    else:
        config = replace(config, n_vocab=tokenizer.n_vocab)
    origins["n_vocab"] = "the tokenizer"
    edits = {name: (default, origins[name]) for name, default in sources["an edit"].items()}
    return Plan(
        config, recipe, options, fitting, texts, files, tokenizer, vocabulary, edits, command
    )
