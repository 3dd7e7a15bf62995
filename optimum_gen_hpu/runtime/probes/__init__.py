"""Small checks of what we assume of the bridge. Import this package after `init`."""

from . import graph_probes, kernel_probes, op_probes, recipe_probes, transfer_probes
from .probe import probes_in

PROBES = probes_in(transfer_probes, graph_probes, recipe_probes, op_probes, kernel_probes)
