"""Every pass that the scheduler can ask for, largest first. They have no rows, so they change nothing."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from tqdm.auto import tqdm

from optimum_gen_hpu.cache.copies import Copy, Discard, Offload, PageCopy, PageMoves, Reload, StateCopy
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.execution.buckets import all_buckets
from optimum_gen_hpu.execution.plans import Prefill, Sampling, Step
from optimum_gen_hpu.execution.step_shapes import InPlaceShapes
from optimum_gen_hpu.models.lora.bank import LoraRows
from optimum_gen_hpu.models.media import Media, pack_media
from optimum_gen_hpu.sampling.hooks import Hooks
from optimum_gen_hpu.sampling.rows import Variant

from .core import Core
from .media import MediaReader
from .sizes import EngineSizes

_UNUSED_KEY = -1
_LOG_EVERY_S = 60
_Launches = Iterator[Callable[[], object]]


def run(
    passes: Sequence[Callable[[], object]], progress: bool, clock: Callable[[], float] = time.monotonic
) -> None:
    """A log gets a line now and then in place of a bar, since a long silence would look like a hung card."""
    bar = tqdm(passes, "Warming up", disable=None if progress else True)  # None: only on a terminal
    logged = clock()
    for done, launch in enumerate(bar, 1):
        launch()
        if progress and bar.disable and clock() - logged >= _LOG_EVERY_S:
            logger.info("Warm-up has run %d of %d passes", done, len(passes))
            logged = clock()


def all_passes(core: Core, media: MediaReader | None = None) -> _Launches:
    sizes = core.sizes
    loop = core.loop
    kinds = list(
        itertools.product(all_buckets(sizes.step_shapes.buckets.rows, sizes.slots)[::-1], core.variants)
    )
    yield core.runner.allocate_all_histories
    for rows, variant in kinds:
        yield functools.partial(loop.runner.insert, {}, variant, padding=rows)
    if media is not None:
        with core.watched.own_changes() if core.watched else contextlib.nullcontext():
            media.sample()  # on its first run, a tower installs hooks
        yield media.warm_up_tower
    yield from _forward_passes(core, None, media)
    yield from lora_passes(core, media)
    samplings = [sampling for rows, variant in kinds for sampling in _samplings(core, rows, variant)]
    for sampling in samplings:
        yield from _samplers(core, sampling)
    if loop.speculation is not None:
        yield functools.partial(core.runner.start_reading_drafts, sizes.drafts)
        yield from loop.speculation.proposer.warmup_passes(samplings, core.step_launch)
    for copy in _copies(sizes):
        yield functools.partial(loop.copy_blocks, copy, core.step_launch)


def _copies(sizes: EngineSizes) -> Iterator[Copy]:
    """Each kind, on the spare page or line."""
    page, line = sizes.blocks, sizes.cache_size.state_lines.spare
    yield from (PageCopy(page, page, 0, group) for group in range(len(sizes.groups)))
    if isinstance(sizes.step_shapes, InPlaceShapes):
        yield PageMoves([], [])
    if sizes.snapshots:
        yield StateCopy(line, line)
    places = {False: page, True: line} if sizes.snapshots else {False: page}
    for is_state, place in places.items() if sizes.host_bytes else ():
        yield from (
            Offload(place, is_state, _UNUSED_KEY),
            Reload(place, is_state, _UNUSED_KEY),
            Discard([_UNUSED_KEY]),
        )


def lora_passes(core: Core, media: MediaReader | None = None) -> _Launches:
    """Those that read the bank of LoRAs."""
    bank = core.runner.lora_bank
    for read_size in bank.read_sizes if bank else ():
        yield from _forward_passes(core, LoraRows([], read_size), media)


def _forward_passes(core: Core, loras: LoraRows | None, media: MediaReader | None) -> _Launches:
    sizes = core.sizes
    runner = core.loop.runner
    sample = media and media.sample()
    for shape in sizes.prefill_shapes.all_shapes():
        plan = Prefill([], shape, is_last=True, loras=loras)
        yield functools.partial(runner.prefill, plan._replace(rehearses_scoring=True), core.step_launch)
        if core.runner.captures(plan, core.step_launch):
            yield functools.partial(runner.prefill, plan, core.step_launch)
        if sample:
            yield functools.partial(_prefill_with_media, core, plan, sample)
    # Steps come last. A cache is reported to take its last writer's layout, for which they are compiled.
    for width in () if core.runner.backend.needs.exact_passes else sizes.step_widths:
        for shape in sizes.step_shapes.all_shapes(width):
            yield functools.partial(runner.step, Step([], shape, loras=loras), core.step_launch)


def _prefill_with_media(core: Core, plan: Prefill, sample: Media) -> None:
    """Its inputs are large, so they are made only now."""
    inputs = pack_media([(sample, 0, 1)], plan.shape.rows, plan.shape.width, core.runner.backend.windows_read)
    core.loop.runner.prefill(plan._replace(inputs=inputs), core.step_launch)


def _samplings(core: Core, rows: int, variant: Variant) -> Iterator[Sampling]:
    """One for each bucket of the history."""
    histories = core.runner.state.histories
    longest = histories.width if variant.needs_history else 1
    for history in reversed(all_buckets(histories.bucket, longest)):
        yield Sampling([], rows, 1, variant, history)


def _samplers(core: Core, single: Sampling) -> _Launches:
    sample = core.loop.runner.sample
    for width, logprobs in itertools.product(core.sizes.step_widths, (False, True)):
        yield functools.partial(sample, single._replace(width=width, logprobs=logprobs), core.step_launch)
    # Uncaptured: around processors, and for the latency breakdown.
    yield functools.partial(sample, single, core.step_launch.uncaptured())
    yield functools.partial(sample, single, core.step_launch, Hooks(timed=True))
