"""`--config FILE`: flags in a YAML file, as `vllm serve` reads them."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import yaml

from optimum_gen_hpu.errors import UsageError

FLAG = "--config"


def with_config_file(words: Sequence[str], is_flag: Callable[[str], bool]) -> list[str]:
    """The file's flags go first, so that those of the command line win under any of their names."""
    places = [place for place, word in enumerate(words) if word.partition("=")[0] == FLAG]
    if not places:
        return list(words)
    if len(places) > 1:
        raise UsageError(f"{FLAG} is given twice")
    [place] = places
    path = words[place].partition("=")[2] or "".join(words[place + 1 : place + 2])
    settings = _read(path)
    if not words[0].startswith("-"):  # MODEL
        settings.pop("model", None)
    # A switch or a list on the command line would otherwise be added to the file's.
    given = {
        word.partition("=")[0][2:].replace("-", "_").removeprefix("no_") for word in words if word[:2] == "--"
    }
    kept = {name: value for name, value in settings.items() if name.removeprefix("no_") not in given}
    stated = [word for name, value in kept.items() for word in _as_words(name, value, is_flag)]
    # The flag in between keeps a list at the file's end from taking MODEL too.
    return [*stated, f"{FLAG}={path}", *words]


def _read(path: str) -> dict[str, object]:
    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"{FLAG}: cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{FLAG}: line {line} of {path} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise UsageError(f"{FLAG}: {path} is not text in UTF-8, or in UTF-16 with a BOM") from None
    if not isinstance(settings, dict) or "config" in settings:
        raise UsageError(f"{FLAG}: {path} must map other flags to their values, as in `max-model-len: 8192`")
    return {str(name).replace("-", "_"): value for name, value in settings.items()}


def _as_words(name: str, value: object, is_flag: Callable[[str], bool]) -> Iterator[str]:
    if value is True:
        yield f"--{name}"
    elif value is False and is_flag(f"--no-{name}"):
        yield f"--no-{name}"
    elif name == "api_key" and value in (
        None,
        False,
        [],
    ):  # a key that was left blank must not open the server
        yield f"--{name}="
    elif name == "api_key" and isinstance(value, list) and len(value) > 1:
        raise UsageError(f"{FLAG}: the server takes one API key")
    elif value is False or value is None or value == []:
        if not is_flag(f"--{name}"):
            raise UsageError(f"{FLAG}: there is no flag --{name}")
    elif isinstance(value, list):
        yield from (f"--{name}", *map(_as_text, value))
    else:
        yield f"--{name}={_as_text(value)}"


def _as_text(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)
