"""Getting a run to its starting line: devices, text, agreement of the hosts, and a first state."""

import json
import math
import platform
import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import tpu_utils
from tpu_utils import require

from .. import Lesson, TrainState, Variables
from ..model import config_file, model_folder
from ..model.answers_only import answer_room
from ..model.peeking import sees_its_targets
from ..model.run_note import VERSION, RunNote
from ..model.vocabulary import read_tokenizer
from ..system import chips, hosts
from ..system.console import alert, say
from ..system.debugger import unwatched
from ..system.files import require_same
from ..text.corpus import raw_checksum
from ..text.tokenizer import Tokenizer
from . import report
from .first_command import FirstCommand, read_first_command
from .fitting import fit, require_host_memory
from .material import Material, Task, Text, first_rows
from .resuming import going_on
from .saved import Saved, read_last_save, read_state
from .settings import Options, Plan
from .writer import Writer


@dataclass
class Start:
    """All that a run begins with."""

    plan: Plan  # fitted to the devices and the text
    mesh: Mesh
    material: Material
    step: int
    state: Any  # on the host; a new model has none yet
    writer: Writer | None  # on the one host that writes


def find_save(lesson: Lesson, out: Path, holder: int) -> Saved | None:
    """On every host, the holder's save. Call it with the folder locked."""
    with hosts.together():
        command = read_first_command(out, [Options, lesson.Config, lesson.Recipe])
        note = read_last_save(lesson, out, bool(command))
        is_mine = note and hosts.host_index() == holder
        mine = [note, command, read_tokenizer(out, out).arguments()] if is_mine else None
    steps = hosts.from_all_hosts(note and note.step)
    problem = f"the hosts hold saves of different steps, {steps}: keep only one"
    require(len(set(steps) - {None}) <= 1, problem)
    if not (sent := hosts.from_all_hosts(mine)[holder]):
        return None
    return Saved(RunNote(*sent[0]), sent[1] and FirstCommand(*sent[1]), Tokenizer(*sent[2]))


def require_agreement(facts: dict[str, Any]) -> None:
    """Hosts with different plans would wait for each other for ever, or train nonsense."""
    all_facts = hosts.from_all_hosts(facts)
    for host, other in enumerate(all_facts):
        require_same(f"host {host} disagrees with host 0", all_facts[0], other)


def _filled(lesson: Lesson, plan: Plan, variables: Variables) -> Variables:
    """With those that it lacks, as the model's first call would make them."""
    cx = lesson.VariableContext(plan.config, variables, plan.recipe.seed)
    X_bt = np.zeros((1, plan.config.n_ctx), np.int32)
    with unwatched():
        jax.eval_shape(partial(lesson.loss, cx), X_bt, X_bt)
    return variables


def _state_of_init(lesson: Lesson, plan: Plan) -> TrainState:
    """The model's variables, and new ones for any that an edited lesson has added."""
    config, init = plan.config, plan.options.init
    with unwatched():
        variables = model_folder.read_model(lesson, init, alert, may_lack=True)[1]
        shapes = lesson.variable_shapes(config)
    if "wpe.weight" in variables:  # a shorter context needs only the first positions
        variables["wpe.weight"] = variables["wpe.weight"][: config.n_ctx]
    if new := [path for path in shapes if path not in variables]:
        _filled(lesson, plan, variables)
        names = dict.fromkeys(re.sub(r"^h\.\d+", "h.N", path) for path in new)
        say(f"new variables, which {init} lacks: {', '.join(names)}")
    problem = f"--init-std would change nothing, since {init} has every variable"
    require(new or "init_std" not in plan.command.flags, f"{problem}: leave it out")
    found = {path: W.shape for path, W in variables.items()}
    require_same(f"flags cannot change the shape of {init}", shapes, found)
    return lesson.init_state(variables)


def _saved_state(lesson: Lesson, plan: Plan, step: int, holder: int) -> TrainState:
    """The holder's state, on every host."""
    with hosts.together(), unwatched():
        if hosts.host_index() == holder:
            state = read_state(lesson, plan.out, step, plan.config)
        else:
            shapes = lesson.variable_shapes(plan.config)
            state = lesson.init_state({p: np.zeros(s, "f") for p, s in shapes.items()})
    return hosts.broadcast(state, holder)


def _note_of(plan: Plan, material: Material) -> RunNote:
    """What a new run's saves say of it. The hosts must agree on that, and on the rhythm."""
    identity = {name: getattr(plan.config, name) for name in config_file.SHAPE} | material.identity
    settings = json.loads(json.dumps(asdict(plan.config) | asdict(plan.recipe)))
    rhythm = {k: v for k, v in asdict(plan.options).items() if isinstance(v, int)}
    require_agreement(identity | settings | rhythm)
    each_once, leaks = plan.fitting.each_once, bool(material.leak)
    options = plan.options
    given = [*map(raw_checksum, (plan.texts, options.val)), options.template, options.encoding]
    return RunNote(VERSION, 0, identity, settings, each_once, leaks=leaks, given=given)


def prepare(lesson: Lesson, wish: Plan, saved: Saved | None, holder: int) -> Start:
    """`wish` is the plan before it is fitted. The caller holds the folder's lock."""
    options, state = wish.options, None
    with hosts.together():
        require_host_memory(wish.config)
        if chips.flops_per_token(wish.config) < 1e8:  # each device holds a state: small models only
            chips.use_cpu_cores(math.ceil(wish.recipe.batch_size / wish.recipe.accumulate))
        mesh = tpu_utils.make_mesh()
        if options.init and not saved:  # this may fail, so it comes before a long text
            state = _state_of_init(lesson, wish)
        material = Task(wish) if options.template else Text(wish)
        plan = fit(wish, mesh, tpu_utils.fast_dtype(), material.tokens_a_pass, material.width)
        Path(options.profile).mkdir(parents=True, exist_ok=True)  # if this fails, let it fail now
    run = _note_of(plan, material)
    if saved:
        with hosts.together():
            run = going_on(lesson, plan, saved, run)
        state = _saved_state(lesson, plan, run.step, holder)
    elif state:
        state = state._replace(variables=hosts.broadcast(state.variables, holder))

    with hosts.together(), unwatched(), chips.hasty_compiler():
        shapes = lesson.variable_shapes(plan.config)
        peeks = sees_its_targets(lesson, plan.config, *first_rows(lesson, plan, material, 1)[:2])
        run = run._replace(peeks=run.peeks or peeks)
        writer = Writer(lesson, plan, run) if hosts.host_index() == holder else None
    if isinstance(material, Task) and not plan.is_debugged:
        variables = state.variables if state else _filled(lesson, plan, {})
        material.answer_room = answer_room(lesson, plan.config, variables, material.train)
    report.say_model(plan, mesh, shapes, lesson.file.name)
    material.say()
    if material.leak:
        say(f"warning: {material.leak}")
    if peeks:
        alert(
            "the model can see its targets, so its losses will be too good, and mean nothing. Look "
            "for a mask that looks ahead, a layer that mixes positions, or unshifted targets"
        )
    names = hosts.from_all_hosts(platform.node())
    say(f"folder: {plan.out}" + (f" on {names[holder]}" if len(names) > 1 else ""))
    report.say_schedule(wish, plan, run.step)
    return Start(plan, mesh, material, run.step, state, writer)
