"""PyTorch's own parts: counts the steps, and has each `DataLoader` serve through a `Feed`."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from typing import Any

from . import flow, notes, source
from .batches import Feed, Largest
from .loops import MEDIUM, Loop, active, steps_made
from .notes import seen
from .tensors import ALLOCATIONS, COUNTS

# So many steps in one pass, or outside any loop, are those of a loop that cannot be cut.
STRAY_STEPS = 12


class Evaluating(threading.local):
    """Within a library's evaluation, each loader cuts itself short."""

    is_on = False


evaluating = Evaluating()


class Steps:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.by_optimizer: dict[int, int] = {}
        # The pass that the last steps were in, and the counts at the first of them.
        self.within: object = None
        self.first = (0, 0)
        # The counts of out-of-memory errors that backward passes have found.
        self.errors: set[int] = set()

    def backward(self) -> None:
        """Work on the CPU alone, such as fitting a tokenizer's model, is not the job's training."""
        if COUNTS[ALLOCATIONS] and self.torch._C._current_graph_task_id() == -1:
            seen.backward_passes += 1
            self.notice_errors()
            self.made()

    def notice_errors(self) -> None:
        """A job that looks for its batch size is refused at its start. This one drops batches."""
        if seen.backward_passes < 100:
            self.errors.add(self.torch.cuda.memory_stats_as_nested_dict().get("num_ooms", 0))
            if len(self.errors) > 3:
                notes.remark("caught", flow.place_of(sys._getframe()))

    def stepped(self, optimizer: object, *_: object) -> None:
        if COUNTS[ALLOCATIONS]:
            own = self.by_optimizer[id(optimizer)] = self.by_optimizer.get(id(optimizer), 0) + 1
            seen.steps = max(seen.steps, own)
            self.made()

    def created(self, optimizer: object) -> None:
        """Its steps go on from those of the optimizers before it."""
        self.by_optimizer[id(optimizer)] = seen.steps
        notes.mark("has_optimizer")

    def made(self) -> None:
        steps = steps_made()
        if seen.backward_passes < 100 or seen.backward_passes % 100 == 0 or seen.steps == 1:
            notes.save()
        within = (id(active.loops[-1]), active.loops[-1].position) if active.loops else None
        if within != self.within or not self.first[0]:
            self.within, self.first = within, (steps, COUNTS[ALLOCATIONS])
        is_long = (
            steps - self.first[0] >= STRAY_STEPS
            and COUNTS[ALLOCATIONS] - self.first[1] > MEDIUM // 4
        )
        if is_long and not notes.LIBRARY_LOOPS:
            self.ask_for_libraries()

    def ask_for_libraries(self) -> None:
        """`fit` starts the job again, and the files that are on the stack are rewritten too."""
        import traceback

        paths = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        own = source.STANDARD_LIBRARY
        installed = {it for it in paths if "-packages/" in it or not it.startswith((own, "<"))}
        seen.library_loops = sorted(
            it
            for it in installed
            if it not in flow.TEXTS and not any(map(it.__contains__, flow.TRUSTED))
        )
        if not seen.library_loops:
            self.first = (0, 0)
            return
        notes.save()
        open(f"{notes.FOLDER}/again", "w").close()
        time.sleep(notes.TIME_LIMIT)


def count_steps(torch: Any) -> None:
    steps, optimizers = Steps(torch), sys.modules["torch.optim.optimizer"]
    run_backward, create = torch.autograd._engine_run_backward, optimizers.Optimizer.__init__

    @functools.wraps(run_backward)
    def counted(*arguments: Any, **options: Any) -> Any:
        steps.backward()
        return run_backward(*arguments, **options)

    @functools.wraps(create)
    def created(optimizer: Any, *arguments: Any, **options: Any) -> None:
        create(optimizer, *arguments, **options)
        steps.created(optimizer)

    torch.autograd._engine_run_backward, optimizers.Optimizer.__init__ = counted, created
    optimizers.register_optimizer_step_post_hook(steps.stepped)


def feed_loaders(torch: Any) -> None:
    data = torch.utils.data
    iterate, fetch = data.DataLoader.__iter__, data.dataloader._BaseDataLoaderIter.__next__
    known: weakref.WeakKeyDictionary[Any, dict[str, Largest]] = weakref.WeakKeyDictionary()

    @functools.wraps(iterate)
    def iterate_with_feed(loader: Any) -> Any:
        iterator, dataset = iterate(loader), loader.dataset
        is_uniform = (
            type(dataset) is data.TensorDataset
            and loader.collate_fn is data.default_collate
            and type(loader.batch_sampler) is data.BatchSampler
        )
        is_counted = hasattr(dataset, "__len__")
        feed = iterator.feed = Feed(known.setdefault(loader, {}), is_uniform, is_counted)
        weakref.finalize(iterator, feed.close).atexit = False
        iterator.own_loop = None
        if evaluating.is_on:
            iterator.own_loop = Loop(flow.place_of(sys._getframe())).__enter__()
            iterator.own_loop.own_cost = 100
            iterator.own_loop.length = len(loader) if is_counted else None
        return iterator

    @functools.wraps(fetch)
    def fetch_from_feed(iterator: Any) -> Any:
        feed = getattr(iterator, "feed", None)
        if not feed:
            return fetch(iterator)
        for loop in active.loops:
            if not loop.feeds or not feed.is_searched:
                loop.feeds.add(feed)
        try:
            if iterator.own_loop and not iterator.own_loop.goes_on():
                raise StopIteration
            return feed.next(lambda: fetch(iterator))
        except StopIteration:
            if iterator.own_loop:
                iterator.own_loop.__exit__()
            raise

    data.DataLoader.__iter__ = iterate_with_feed
    data.dataloader._BaseDataLoaderIter.__next__ = fetch_from_feed
