"""Small checks of what we assume of the bridge. Import this package after `init`."""

from . import fp8_probes, graph_probes, int4_probes, kernel_probes, op_probes, recipe_probes, transfer_probes
from .probe import probes_in

PROBES = probes_in(
    transfer_probes, graph_probes, recipe_probes, op_probes, kernel_probes, fp8_probes, int4_probes
)
