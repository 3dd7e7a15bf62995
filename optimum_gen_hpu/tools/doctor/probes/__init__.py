"""Small checks of what we assume of the bridge. Import this package after `init`."""

from . import graphs, kernels, ops, transfers
from .probe import probes_in

PROBES = probes_in(transfers, graphs, ops, kernels)
