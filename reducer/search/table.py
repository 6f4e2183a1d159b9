"""The passes, in the order in which they run."""

from collections.abc import Sequence

from .passes import (
    bypass,
    declarations,
    hints,
    hoist,
    inner,
    nodes,
    numbers,
    optional,
    outputs,
    runs,
    shrink,
    synthesize,
    window,
)
from .state import Pass

# This changes values, but spares all the other passes huge ones.
CROP: Sequence[Pass] = (shrink.crop,)
# These find the neighbourhood of the fault in a few sessions.
NARROW: Sequence[Pass] = (
    runs.drop_state,
    runs.drop_runs,
    hoist.inline_functions,
    hints.locate,
    hints.blamed,
    window.window,
    window.confirm,
)
# These leave each value as it was in the user's run, so what still fails after them is the user's failure.
CUT: Sequence[Pass] = (
    *NARROW,
    declarations.simplify_declarations,
    hoist.hoist_bodies,
    nodes.drop_nodes,
    outputs.drop_outputs,
)
# These change values, so each candidate is also checked for rounding.
REWRITE: Sequence[Pass] = (
    inner.drop_inner_nodes,
    synthesize.synthesize,
    numbers.replace_lists,
    shrink.replace_fed_sizes,
    shrink.shrink,
    numbers.replace_entries,
    bypass.bypass_nodes,
    optional.drop_optional,
    synthesize.synthesize,
    runs.drop_state,
    runs.drop_runs,
    hoist.hoist_bodies,
    nodes.drop_nodes,
    outputs.drop_outputs,
    declarations.simplify_declarations,
)
