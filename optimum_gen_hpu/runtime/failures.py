"""Leaves the card fit for another try after a pass has raised."""

from optimum_gen_hpu.errors import first_line

from .bridge import core, hpu, internal
from .out_of_memory import is_out_of_memory

# The lazy bridge puts two lines that end so before the cause of a failed launch.
_PREAMBLE_END = "$HABANA_LOGS/ for details"
_MOST_WAITS = 8  # eager mode has three queues, and each keeps one error at a time


def recover(error: Exception) -> str:
    """Returns its cause in one line. A lack of memory is no fault of the pass, and is raised again.

    The bridge compiles and runs in other threads, and raises their errors at some later op. A kernel that
    fails in each layer would otherwise fail the next try too.
    """
    if is_out_of_memory(error):
        raise error
    for _ in range(_MOST_WAITS):
        try:
            if internal.is_lazy():
                core.mark_step()
            hpu.synchronize()
            break
        except RuntimeError as later:
            if is_out_of_memory(later):
                raise
    return f"{type(error).__name__}: {first_line(str(error).rpartition(_PREAMBLE_END)[2])}"
