"""One training run: the lesson's loop, and after each step logging, validating and saving.

In a pod every host runs this, and they do everything in step.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import jax
import numpy as np

import tpu_utils
from tpu_utils import UserError, require

from .. import Lesson, Metrics, Recipe, TrainState
from ..model.answers_only import at_answers
from ..system import debugger, hosts, stopping
from ..system.console import say
from . import report
from .material import first_rows
from .scores import Scorer
from .start import Start
from .writer import Entry

_LONGEST_SILENCE = 15  # seconds


class Monitor:
    """Does whatever is due after a step. Mostly, nothing is."""

    def __init__(self, lesson: Lesson, start: Start) -> None:
        self._lesson, self._start, self._writer = lesson, start, start.writer
        self.history = list(start.writer.history) if start.writer else []  # the whole log
        tokens = start.material.val_tokens
        self.val_losses = {  # by step; a fine-tune's from 0
            entry["step"]: entry["val_loss"]
            for entry in self.history
            if "val_loss" in entry and entry.get("val_tokens", tokens) == tokens
        }
        self.asked_to_stop: Callable[[int], bool] = lambda step: False
        self.stopping = False
        self.restart_clock()

    def restart_clock(self) -> None:
        self._unread: list[Metrics] = []  # each step's, still on the device
        self._since = time.monotonic()

    def _shall_stop(self, step: int) -> bool:
        self.stopping = self.stopping or self.asked_to_stop(step)
        return self.stopping

    def _read(self, step: int, tokens_a_step: float) -> Entry:
        """An entry for the log. Only here does the host fetch numbers from the device."""
        readings = jax.device_get(self._unread)
        for at, metrics in enumerate(readings, step - len(readings) + 1):
            finite = np.isfinite([metrics["loss"], metrics.get("grad_norm", 0)]).all()
            require(finite, f"the loss or its gradient is not finite at step {at}: lower --lr")
        speed = len(readings) * tokens_a_step / max(time.monotonic() - self._since, 1e-9)
        latest = jax.tree.map(lambda A: np.asarray(A, float).tolist(), readings[-1])
        return {"step": step, **latest, "tokens_per_second": speed}

    def validate(self, variables: Any, step: int) -> Entry:
        """Numbers for the log, or none if we are asked to stop: the save then comes first."""

        def between() -> None:
            if self._shall_stop(step):
                raise InterruptedError

        start = self._start
        scorer = Scorer(self._lesson, start.plan.config, variables, start.mesh, between)
        try:
            entry = start.material.validate(scorer)
        except InterruptedError:
            return {}
        value = self.val_losses[step] = entry["val_loss"]
        require(math.isfinite(value), f"val_loss is not finite at step {step}: lower --lr")
        return entry | {"val_tokens": start.material.val_tokens}

    def after(self, step: int, state: TrainState, metrics: Metrics) -> None:
        self._unread.append(metrics)
        start, plan = self._start, self._start.plan
        options, first, last = plan.options, step == start.step + 1, step == plan.recipe.steps

        def due(every: int) -> bool:
            return last or (every > 0 and step % every == 0)

        validate, save = due(options.eval_every), self._shall_stop(step) or due(options.save_every)
        log = due(options.log_every) or validate or save
        # Hosts must all decide alike, so only one that is alone may go by its clock.
        silent = hosts.host_count() == 1 and time.monotonic() > self._since + _LONGEST_SILENCE
        if not (log or first or silent):
            return
        tokens_a_step = plan.recipe.batch_size * start.material.tokens_a_row
        entry = self._read(step, tokens_a_step)
        if validate:
            entry |= self.validate(state.variables, step)
        report.say_step(entry, plan, start.mesh, tokens_a_step, first)
        if log:
            self.log(entry)
        if save or self.stopping:
            self._save(state, wait=last or self.stopping)
        self.restart_clock()

    def log(self, entry: Entry) -> None:
        self.history.append(entry)
        with hosts.together():
            if self._writer:
                self._writer.log(entry)

    def _wait(self) -> None:
        with hosts.together():
            if self._writer:
                self._writer.wait()

    def _save(self, state: TrainState, wait: bool) -> None:
        self._wait()  # one save at a time, so that memory holds one copy
        if self._writer:
            self._writer.save(tpu_utils.to_host(state))
        elif not all(A.is_fully_replicated for A in jax.tree.leaves(state)):
            tpu_utils.to_host(state)  # every host must send its share
        if wait:
            self._wait()


def _profiled(updates: Iterator, folder: str, steps: int) -> Iterator:
    """Trace this process's steps 4 to 8, when they are steady, or the last if there are fewer."""
    if hosts.host_count() > 1:  # they may share a disk
        folder = os.path.join(folder, f"host-{hosts.host_index()}")
    yield from islice(updates, min(3, steps - 1))
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        yield from islice(updates, 5)
    yield from updates


def _begun(lesson: Lesson, start: Start, recipe: Recipe) -> Iterator:
    """The lesson's loop, once it has made its first update."""
    plan, state = start.plan, start.state
    material, narrowing = start.material, {}
    if material.answer_room:
        narrowing = {"loss": at_answers(lesson.loss), "may_cut": True}
    with nullcontext() if plan.is_debugged else debugger.announced_tracers(lesson):
        if state:  # the loop makes the plain call only for a new model
            rows = first_rows(lesson, plan, material, debugger.few_rows(plan.config))
            lesson.plain_call(plan.config, state.variables, rows[:2])
        source = material.to_train_on(lesson, plan)
        updates = lesson.train(plan.config, recipe, source, start.mesh, state, **narrowing)
        return chain([next(updates)], updates)


def _updates(lesson: Lesson, start: Start) -> Iterator:
    """The lesson refuses to accumulate an edited loss that this would change. Then we do not."""
    recipe = start.plan.recipe
    try:
        for state, metrics in _begun(lesson, start, recipe):
            start.state = state  # this also lets go of the host's copy
            yield state, metrics
    except UserError as error:
        if "accumulate" in start.plan.fitting.fixed or "accumulate" not in str(error):
            raise
        if start.writer:
            start.writer.run.settings["accumulate"] = 1
        yield from _begun(lesson, start, replace(recipe, accumulate=1))


def _train(lesson: Lesson, start: Start, monitor: Monitor) -> TrainState:
    """Take the loop's updates up to the last, or until we are asked to stop."""
    options = start.plan.options
    if options.init and start.step == 0:
        before = monitor.validate(tpu_utils.replicate(start.state.variables, start.mesh), 0)
        say(f"before fine-tuning: {report.validation(before)}")
    say("making a first, plain call of the model, in which pdb sees numbers")
    monitor.restart_clock()
    updates = _updates(lesson, start)
    if options.profile:
        updates = _profiled(updates, options.profile, start.plan.recipe.steps - start.step)
    if hosts.host_count() == 1:  # there is nothing to save yet, so a signal may end the compiling
        updates = chain([next(updates)], updates)
    with stopping.stop_requests() as monitor.asked_to_stop:
        for step, (state, metrics) in enumerate(updates, start.step + 1):
            monitor.after(step, state, metrics)
            if monitor.stopping:
                break
    return state


def _finished(start: Start, monitor: Monitor) -> TrainState:
    """With no step left, its last validation may be missing, or of other --eval-tokens."""
    say("the run is finished, so nothing is trained")
    last = [entry for entry in monitor.history if entry["step"] == start.step]
    entry = next(chain(*hosts.from_all_hosts(last)), {"val_loss": 0})
    tokens = start.material.val_tokens
    is_other = entry.get("val_tokens", tokens) != tokens
    if "val_loss" not in entry or (is_other and "eval_tokens" in start.plan.fitting.fixed):
        variables = tpu_utils.replicate(start.state.variables, start.mesh)
        entry |= monitor.validate(variables, start.step)
        say(f"step {start.step:>5}  {report.validation(entry)}")
        monitor.log(entry)
    return start.state


def run(lesson: Lesson, start: Start, monitor: Monitor) -> TrainState:
    """Train from `start`, up to the last step or until we are asked to stop. The state is saved."""
    with ExitStack() as stack:
        if start.writer:
            stack.enter_context(closing(start.writer))
        if start.plan.is_debugged:
            stack.enter_context(debugger.plain_training(lesson))
        if start.step == start.plan.recipe.steps:
            return _finished(start, monitor)
        return _train(lesson, start, monitor)
