"""List the passes, in the order in which they run."""

from collections.abc import Sequence

from .passes import shrink, structure, synthesize
from .state import Pass

# This changes values, but spares all the other passes huge ones.
CROP: Sequence[Pass] = (shrink.crop,)
# These find the neighbourhood of the fault in a few sessions.
NARROW: Sequence[Pass] = (
    structure.drop_state,
    structure.drop_runs,
    structure.inline_functions,
    structure.locate,
    structure.blamed,
    structure.window,
    structure.confirm,
)
# These leave each value as it was in the user's run, so what still fails after them is the user's failure.
CUT: Sequence[Pass] = (
    *NARROW,
    structure.simplify_declarations,
    structure.hoist_bodies,
    structure.drop_nodes,
    structure.drop_outputs,
)
# These change values, so each candidate is also checked for rounding.
REWRITE: Sequence[Pass] = (
    structure.drop_inner_nodes,
    synthesize.synthesize,
    synthesize.replace_lists,
    shrink.replace_fed_sizes,
    shrink.shrink,
    synthesize.replace_entries,
    structure.bypass_nodes,
    structure.drop_optional,
    synthesize.synthesize,
    structure.drop_state,
    structure.drop_runs,
    structure.hoist_bodies,
    structure.drop_nodes,
    structure.drop_outputs,
    structure.simplify_declarations,
)
