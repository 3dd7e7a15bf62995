"""How much memory packed weights may take."""

import re
from pathlib import Path

from optimum_gen_hpu.emulator.machine.process_memory import mem_get_info


def _has_room(extra: int, held: int) -> bool:
    """Packed weights take at most half of the memory that would be free without them."""
    return held + extra <= free_bytes() - extra


def free_bytes() -> int:
    within_limit = mem_get_info()[0]
    try:
        available = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return within_limit
    return min(within_limit, int(available[1]) * 1024) if available else within_limit
