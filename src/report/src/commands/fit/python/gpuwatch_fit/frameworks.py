"""Loops that libraries run for the job: Hugging Face's `Trainer` and `generate`, and Lightning."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, Callable

from . import flow, notes, tensors
from .loops import Loop, active
from .training import evaluating


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Has a function that takes the original first run in a method's place, if there is one."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original:

            @functools.wraps(original)
            def replacement(*arguments: Any, **options: Any) -> Any:
                return wrapper(original, *arguments, **options)

            setattr(owner, name, replacement)

    return replace


@contextlib.contextmanager
def loop_of(owner: Any) -> Iterator[Loop]:
    """The loop's first pass begins at once, and `owner.gpuwatch_loop` is asked after each."""
    with Loop(flow.place_of(sys._getframe())) as loop:
        loop.own_cost = 300
        loop.goes_on()
        owner.gpuwatch_loop = loop
        try:
            yield loop
        finally:
            del owner.gpuwatch_loop


def evaluate(original: Any, *arguments: Any, **options: Any) -> Any:
    before, evaluating.is_on, depth = evaluating.is_on, True, len(active.loops)
    notes.mark("evaluated")
    try:
        return original(*arguments, **options)
    finally:
        evaluating.is_on = before
        for loop in active.loops[depth:][::-1]:
            loop.__exit__(sys.exc_info()[0])


def attach_trainer(module: Any) -> None:
    around(module.Trainer, "evaluation_loop")(evaluate)

    @around(module.Trainer, "_inner_training_loop")
    def train(original: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        def force_phases() -> None:
            control, settings = trainer.control, trainer.args
            control.should_evaluate = settings.eval_strategy != "no"
            control.should_save = settings.save_strategy in ("steps", "epoch")

        with loop_of(trainer.callback_handler) as loop:
            loop.force_phases = force_phases
            return original(trainer, *arguments, **options)

    @around(module.CallbackHandler, "on_step_end")
    def step(
        original: Any, handler: Any, settings: Any, state: Any, control: Any, **options: Any
    ) -> Any:
        control = original(handler, settings, state, control, **options)
        if loop := getattr(handler, "gpuwatch_loop", None):
            loop.length = state.max_steps - state.global_step + loop.position
            if not loop.goes_on():
                control.should_training_stop = True
        return control


def attach_generation(module: Any) -> None:
    """Only its length ends a sequence."""
    torch = sys.modules["torch"]

    @around(module.StoppingCriteriaList, "__call__")
    def is_done(original: Any, criteria: Any, tokens: Any, *arguments: Any, **options: Any) -> Any:
        notes.mark("generated")
        tensors.trim_cache(tensors.COUNTS[tensors.HIGHEST])
        if criteria.max_length is None:
            return original(criteria, tokens, *arguments, **options)
        is_full = tokens.shape[-1] >= criteria.max_length
        return torch.full(tokens.shape[:1], is_full, dtype=torch.bool, device=tokens.device)

    name = "_beam_search_has_unfinished_sequences"
    if hasattr(module.GenerationMixin, name):
        goes_on = staticmethod(lambda _heuristic, _finished, at_end, *_: not at_end.all())
        setattr(module.GenerationMixin, name, goes_on)


def attach_lightning(loops: Any) -> None:
    around(loops._EvaluationLoop, "run")(evaluate)
    around(loops._PredictionLoop, "run")(evaluate)

    @around(loops._FitLoop, "run")
    def fit(original: Any, epochs: Any) -> Any:
        # An epoch that is not run would have no validation.
        if epochs.trainer.check_val_every_n_epoch:
            epochs.trainer.check_val_every_n_epoch = 1
        with loop_of(epochs) as loop:
            loop.length = epochs.max_epochs if (epochs.max_epochs or 0) > 0 else None
            return original(epochs)

    @around(loops._FitLoop, "on_advance_end")
    def end_epoch(original: Any, epochs: Any) -> None:
        original(epochs)
        loop = epochs.gpuwatch_loop
        if epochs.epoch_loop.max_steps > 0 and 0 < epochs.max_batches < float("inf"):
            batches = epochs.epoch_loop.max_steps * epochs.trainer.accumulate_grad_batches
            loop.length = min(-(-batches // epochs.max_batches), loop.length or batches)
        if not loop.goes_on():
            epochs.min_epochs, epochs.epoch_loop.min_steps = 0, None
            epochs.trainer.should_stop = True

    @around(loops._TrainingEpochLoop, "run")
    def run_epoch(original: Any, batches: Any, *arguments: Any) -> Any:
        trainer = batches.trainer
        most = batches.max_steps * trainer.accumulate_grad_batches
        lengths = [it for it in (trainer.num_training_batches, most) if 0 < it < float("inf")]
        with loop_of(batches) as loop:
            loop.length = min(lengths, default=None)
            return original(batches, *arguments)

    @around(loops._TrainingEpochLoop, "on_advance_end")
    def end_batch(original: Any, batches: Any, *arguments: Any) -> None:
        if not batches.gpuwatch_loop.goes_on():
            batches.batch_progress.is_last_batch = True
        original(batches, *arguments)

    @around(loops._TrainingEpochLoop, "_should_check_val_fx")
    def validates(original: Any, batches: Any, *arguments: Any) -> bool:
        is_at_end = batches.batch_progress.is_last_batch and batches._should_check_val_epoch()
        return is_at_end or original(batches, *arguments)
