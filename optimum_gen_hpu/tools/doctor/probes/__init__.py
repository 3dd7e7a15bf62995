"""Small checks of what we assume of the bridge. Import this package after `init`."""

from . import generation, graphs, kernels, ops, transfers
from .probe import Probe

# They run in this order, from the most basic to whole calls.
PROBES = {
    value.name: value
    for module in (transfers, graphs, ops, kernels, generation)
    for value in vars(module).values()
    if isinstance(value, Probe)
}
