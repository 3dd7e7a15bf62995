"""Intel's cache of compiled recipes on disk, which the bridge configures from one variable."""

import os

VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
# Past its limit the bridge deletes the oldest recipes, which the next warm-up needs first. Its default of
# 1,024 MB leaves little for each of several hundred.
SIZE_MB = 8192


def checked_folder(given: str | os.PathLike[str]) -> str:
    """The absolute path of a folder that the variable can name. It need not exist yet."""
    name = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(name, str) or not name:
        raise ValueError(f"`recipe_cache` must be the path of a directory, but is {given!r}.")
    folder = os.path.abspath(os.path.expanduser(name))
    if "," in folder:
        raise ValueError(f"`recipe_cache` cannot be {folder}: the bridge would cut the path at its comma.")
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise ValueError(f"`recipe_cache` must be a directory, and {folder} is not.")
    # An empty variable says nothing, but an empty first field turns the cache off.
    if os.environ.get(VARIABLE) and not is_configured(folder):
        raise ValueError(f"`recipe_cache` {folder} contradicts {VARIABLE}={os.environ[VARIABLE]}.")
    return folder


def configured_folder() -> str | None:
    return os.environ.get(VARIABLE, "").partition(",")[0] or None


def is_configured(folder: str) -> bool:
    configured = configured_folder()
    return configured is not None and os.path.realpath(configured) == os.path.realpath(folder)


def configure(folder: str) -> None:
    """Call this before the bridge loads. A variable that names the folder already keeps its other fields."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"`recipe_cache`: cannot create {folder}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"`recipe_cache`: cannot write to {folder}.")
    if not is_configured(folder):
        # The fields are the folder, whether to empty it at the start, and its limit. Some releases take no
        # fourth. In its inference mode the bridge appends the rank, which the slash keeps inside the folder.
        os.environ[VARIABLE] = f"{os.path.join(folder, '')},false,{SIZE_MB}"
