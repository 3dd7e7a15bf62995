"""The prompts of --dataset_name, from a local file or through the `datasets` library."""

import argparse
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator

import optimum_gen_hpu
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import installed_version, naming
from optimum_gen_hpu.tools.prompt_file.reader import SUFFIXES, open_prompts
from optimum_gen_hpu.tools.prompt_file.rows import choose_column

logger = logging.getLogger(__name__)


def is_local_file(name: str) -> bool:
    is_path = name.startswith(("/", ".", "~")) or name.lower().endswith(SUFFIXES)
    return not os.path.isdir(name) and (is_path or os.path.exists(name))


def read_dataset(args: argparse.Namespace) -> list[str]:
    name = args.dataset_name
    cells = _read_file(args) if is_local_file(name) else _read_hub(args)
    prompts = list(itertools.islice(_filled(cells), _limit(args)))
    if not prompts:
        raise UsageError(f"--dataset_name: {name} holds no prompts")
    return prompts


def _limit(args: argparse.Namespace) -> int | None:
    limits = [
        args.dataset_max_samples,
        args.n_iterations * args.batch_size if args.run_partial_dataset else 0,
    ]
    return min((limit for limit in limits if limit > 0), default=None)


def _filled(cells: Iterable[str | None]) -> Iterator[str]:
    warned = False
    for cell in cells:
        if cell and cell.strip():
            yield cell
        elif not warned:
            logger.warning("Rows without a prompt are skipped")
            warned = True


def _read_file(args: argparse.Namespace) -> list[str | None]:
    """`run` cannot report a failed row as `batch` does, so a bad row refuses the whole file."""
    with open_prompts(
        args.dataset_name, args.input_format, args.encoding, args.column_name, only_prompts=True
    ) as source:
        place = f"{source.name}, {'row' if source.format == 'json' else 'line'}"
        rows = list(source.rows())
        if bad := next((row for row in rows if row.fault), None):
            raise UsageError(f"{place} {bad.number}: {bad.fault}")
        column = source.column()
        source.warn_of_padding()
    cells = []
    for row in rows:
        cell = row.fields.get(column)
        if cell is not None and not isinstance(cell, str):
            raise UsageError(f"{place} {row.number}: {column!r} is not text")
        if re.search("[\ud800-\udfff]", cell or ""):
            raise UsageError(f"{place} {row.number}: {column!r} holds half of a surrogate pair")
        cells.append(cell)
    return cells


def _read_hub(args: argparse.Namespace) -> Iterable[str | None]:
    if args.input_format or args.encoding:
        raise UsageError(f"--input_format and --encoding are for a file, and {args.dataset_name} is none")
    if installed_version("datasets") is None:
        raise UsageError(
            f"--dataset_name: {args.dataset_name} is not a file, and a Hub dataset needs the `datasets` extra"
        )
    # datasets imports torch, which may load the bridge, so the mode must be chosen first.
    optimum_gen_hpu.init(args.device, mode=args.execution_mode, recipe_cache=args.recipe_cache)
    from datasets import load_dataset

    with naming(args.dataset_name):
        splits = load_dataset(args.dataset_name, token=args.token)
    rows = splits[next(name for name in ("test", "validation", "train", *splits) if name in splits)]
    texts = [name for name, feature in rows.features.items() if _is_text(feature)]
    column = choose_column(args.dataset_name, texts, args.column_name)
    # The shuffle is seeded, so that every rank takes the same rows.
    return (row[column] for row in rows.select_columns([column]).shuffle(seed=args.seed))


def _is_text(feature: object) -> bool:
    return getattr(feature, "dtype", None) in ("string", "large_string")
