"""Getting a run to its starting line: devices, text, agreement of the hosts, and a first state."""

from __future__ import annotations

import json
import math
import platform
import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

import tpu_utils
from tpu_utils import require

from .. import Lesson
from ..model import config_file, likeness, model_folder
from ..system import chips, hosts
from ..system.console import alert, say
from ..system.debugger import unwatched
from ..system.files import require_same
from ..text.corpus import Corpus
from ..text.split import Split, read_split
from ..text.tokenizer import Tokenizer
from . import report
from .fitting import fit, require_host_memory
from .saved import Saved, read_saved, read_state, require_resumable
from .settings import Plan
from .writer import Writer

if TYPE_CHECKING:
    from jax_transformer import TrainState


@dataclass
class Start:
    """All that a run begins with."""

    plan: Plan  # fitted to the devices and the text
    mesh: Mesh
    split: Split
    scored: Corpus  # as much of the validation text as --eval-tokens allows
    step: int
    state: TrainState | None  # on the host; a new model has none yet
    writer: Writer | None  # on the one host that writes

    @property
    def is_finished(self) -> bool:
        return self.step >= self.plan.recipe.steps

    def take_state(self) -> TrainState | None:
        """Hand the state over, so that it need not stay in the host's memory."""
        state, self.state = self.state, None
        return state


def find_save(out: str) -> tuple[Saved | None, int]:
    """The save in the folder `out` of any host, and that host. It stays the one that writes."""
    with hosts.together():
        mine = read_saved(Path(out))
    saves = hosts.from_all_hosts(mine and asdict(mine))
    steps = [save and save["step"] for save in saves]
    problem = f"the hosts hold saves of different steps, {steps}: keep only one"
    require(len(set(steps) - {None}) <= 1, problem)
    holder = next((host for host, save in enumerate(saves) if save), 0)
    return Saved.from_dict(saves[holder]) if saves[holder] else None, holder


def require_agreement(facts: dict[str, Any]) -> None:
    """Hosts with different plans would wait for each other for ever, or train nonsense."""
    all_facts = hosts.from_all_hosts(facts)
    for host, other in enumerate(all_facts):
        require_same(f"host {host} disagrees with host 0", all_facts[0], other)


def _make_mesh(plan: Plan) -> Mesh:
    if chips.flops_per_token(plan.config) < 1e8:  # each device holds a state: small models only
        chips.use_cpu_cores(math.ceil(plan.recipe.batch_size / plan.recipe.accumulate))
    return tpu_utils.make_mesh()


def _state_of_init(lesson: Lesson, plan: Plan) -> TrainState:
    """The model's variables, and new ones for any that an edited lesson has added."""
    config, init = plan.config, plan.options.init
    with unwatched():
        variables = model_folder.read_model(lesson, init, alert, may_lack=True)[1]
        shapes = lesson.variable_shapes(config)
    if "wpe.weight" in variables:  # a shorter context needs only the first positions
        variables["wpe.weight"] = variables["wpe.weight"][: config.n_ctx]
    if new := [path for path in shapes if path not in variables]:
        cx = lesson.VariableContext(config, variables, plan.recipe.seed)
        X_bt = np.zeros((1, 1), np.int32)
        with unwatched():
            jax.eval_shape(partial(lesson.loss, cx), X_bt, X_bt)
        names = dict.fromkeys(re.sub(r"^h\.\d+", "h.N", path) for path in new)
        say(f"new variables, which {init} lacks: {', '.join(names)}")
    found = {path: W.shape for path, W in variables.items()}
    require_same(f"flags cannot change the shape of {init}", shapes, found)
    return lesson.init_state(variables)


def _saved_state(
    lesson: Lesson, plan: Plan, saved: Saved, holder: int
) -> tuple[TrainState, Tokenizer]:
    """The holder's state on every host, and there the folder's tokenizer, with any edits."""
    with hosts.together(), unwatched():
        if hosts.host_index() == holder:
            state, tokenizer = read_state(lesson, plan.out, saved, plan.config)
        else:
            shapes = lesson.variable_shapes(plan.config)
            zeros = {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}
            state, tokenizer = lesson.init_state(zeros), plan.tokenizer
    return hosts.broadcast(state, holder), tokenizer


def _describe(plan: Plan, split: Split, saved: Saved | None) -> Saved:
    """What this run's saves will say of it. The hosts must agree on that, and on the rhythm."""
    identity = {name: getattr(plan.config, name) for name in config_file.SHAPE} | split.identity
    settings = json.loads(json.dumps(asdict(plan.config) | asdict(plan.recipe)))
    rhythm = {k: v for k, v in asdict(plan.options).items() if isinstance(v, int)}
    require_agreement(identity | settings | rhythm)
    if saved is None:
        return Saved(0, identity, settings, False, plan.beginning)
    beginning = saved.beginning or plan.beginning
    return Saved(saved.step, identity, settings, saved.format_1_split, beginning)


def _say_schedule(wish: Plan, plan: Plan, run: Saved, saved: Saved | None) -> None:
    if saved:
        if saved.beginning:
            say(f"the folder has a save; {saved.how_to_resume(plan.out)}")
        if plan.options.init:
            say("the weights come from the save, and not from --init")
        report.say_changes(saved.settings, run.settings)
    verb = f"resuming at step {run.step} of" if saved else "training for"
    cut = f" (not {wish.recipe.steps}: the text is short)"
    size = f"{plan.recipe.steps} steps of {plan.recipe.batch_size} x {plan.config.n_ctx}"
    say(f"{verb} {size}{cut if plan.recipe.steps < wish.recipe.steps else ''}")


def prepare(lesson: Lesson, wish: Plan, saved: Saved | None, holder: int) -> Start:
    """`wish` is the plan before it is fitted. `saved` and `holder` are from `find_save`."""
    options, state, tokenizer = wish.options, None, wish.tokenizer
    with hosts.together():
        require_host_memory(wish.config)
        mesh = _make_mesh(wish)
        if options.init and not saved:  # this may fail, so it comes before a long text
            state = _state_of_init(lesson, wish)
        split = read_split(wish.sources, tokenizer, options.encoding, wish.config.n_ctx)
        plan = fit(wish, mesh, tpu_utils.fast_dtype(), len(split.train))
        Path(options.profile).mkdir(parents=True, exist_ok=True)  # if this fails, let it fail now
    run = _describe(plan, split, saved)
    if saved:
        require_resumable(lesson, plan.out, saved, run.identity)
        state, tokenizer = _saved_state(lesson, plan, saved, holder)
    elif state:
        state = state._replace(variables=hosts.broadcast(state.variables, holder))

    scored = split.val.section(0, max(options.eval_tokens or len(split.val), 2))
    with hosts.together(), unwatched(), chips.hasty_compiler():
        shapes = lesson.variable_shapes(plan.config)
        scopes = likeness.shared_masks(lesson, plan.config, shapes) if plan.config.dropout else []
        writes = hosts.host_index() == holder
        writer = Writer(lesson, plan.out, run, plan.config, tokenizer) if writes else None
    report.say_model(plan, mesh, shapes)
    report.say_edits(plan, lesson.file.name)
    if scopes:
        remedy = 'pass cx.scope("another") to the second'
        alert(f"two calls of dropout in the scope '{scopes[0]}' draw the same mask: {remedy}")
    report.say_text(plan, split, scored)
    names = hosts.from_all_hosts(platform.node())
    say(f"folder: {plan.out}" + (f" on {names[holder]}" if len(names) > 1 else ""))
    _say_schedule(wish, plan, run, saved)
    return Start(plan, mesh, split, scored, run.step, state, writer)
