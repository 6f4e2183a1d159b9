"""Parse --state, which names the outputs that come back as inputs in the next run, and find such pairs by name.

A state maps each of those inputs to the output that feeds it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from onnx import GraphProto

from ..errors import UsageError
from .inputs import NamedSample, Port, Ports, find_port, ports

# The pieces of a name that tell a state's input from its output, as in h_in and h_out, h0 and hn, or
# past_key_values.3.key and present.3.key.
ENDS = re.compile(
    r"(past|present)_key_values|past|present|new|next|prev(ious)?|(in|out)(put)?|(?<=\b[hc])[0n]\b|[\W_]",
)


def parse(specs: Iterable[str], main: GraphProto) -> dict[str, str]:
    """Return the state that these specs name."""
    inputs, outputs = ports(main.input), ports(main.output)
    state: dict[str, str] = {}
    for spec in specs:
        if "=" not in spec:
            raise UsageError(f"--state '{spec}' names no input; write it as OUTPUT=INPUT")
        first, _, second = (part.strip(" '\"") for part in spec.partition("="))  # Windows passes single quotes on
        pairs = _find_pairs(first, second, outputs, inputs)
        if not pairs and _find_pairs(second, first, outputs, inputs):
            raise UsageError(f"--state '{spec}' is the wrong way round; write {second}={first}")
        if not pairs and "*" in spec:
            specs_that_fit = " ".join(as_specs(likely(main), main))
            hint = (
                f"did you mean {specs_that_fit}?" if specs_that_fit else "each * must stand for the same text in both"
            )
            raise UsageError(f"--state '{spec}' matches no output and input; {hint}")
        for output, given in pairs or [(find_port(first, outputs), find_port(second, inputs))]:
            if not _fits(output, given):
                raise UsageError(f"--state '{spec}' does not fit: {output}, but {given}")
            if state.setdefault(given.name, output.name) != output.name:
                raise UsageError(f"--state feeds '{given.name}' from two outputs; keep one")
    return state


def _find_pairs(output: str, given: str, outputs: Ports, inputs: Ports) -> list[tuple[Port, Port]]:
    """Return the outputs and inputs with these names, in which each * stands for the same text on both sides."""

    def by_wildcards(pattern: str, known: Ports) -> dict[tuple[str, ...], Port]:
        expression = re.compile("(.*)".join(map(re.escape, pattern.split("*"))))
        return {found.groups(): port for name, port in known.items() if (found := expression.fullmatch(name))}

    matching_inputs = by_wildcards(given, inputs)
    matching_outputs = by_wildcards(output, outputs)
    return [(port, matching_inputs[texts]) for texts, port in matching_outputs.items() if texts in matching_inputs]


def likely(main: GraphProto) -> dict[str, str]:
    """Return the state that the model seems to have, by the types, shapes and names of its inputs and outputs."""
    by_stem = {_stem(port.name): port for port in ports(main.input).values() if _stem(port.name)}
    pairs = [(output, by_stem.get(_stem(output.name))) for output in ports(main.output).values()]
    return {given.name: output.name for output, given in pairs if given and _fits(output, given)}


def as_specs(state: Mapping[str, str], main: GraphProto) -> list[str]:
    """Return few specs that name exactly this state. Pairs whose names differ in the same way share a wildcard."""
    inputs, outputs = ports(main.input), ports(main.output)
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, output in state.items():
        ending = next(name[at:] for at in range(len(name) + 1) if output.endswith(name[at:])).lstrip("._")
        groups[output.removesuffix(ending) + "*", name.removesuffix(ending) + "*"][name] = output
    specs = []
    for patterns, group in groups.items():
        matched = {given.name: output.name for output, given in _find_pairs(*patterns, outputs, inputs)}
        is_exact = len(group) > 1 and matched == group
        specs += ["=".join(patterns)] if is_exact else [f"{output}={name}" for name, output in group.items()]
    return specs


def without_repeated_start(samples: Iterable[NamedSample], state: Mapping[str, str]) -> Iterator[NamedSample]:
    """Yield the samples, without the empty caches that later ones have only inherited from the first.

    An empty cache begins a new sequence, but only after a sample whose own cache was not empty.
    """
    was_empty: set[str] = set()
    for sample in samples:
        is_empty = {name for name in state if name in sample.arrays and not sample.arrays[name].size}
        kept = {name: array for name, array in sample.arrays.items() if name not in is_empty & was_empty}
        yield sample._replace(arrays=kept)
        was_empty = is_empty


def _stem(name: str) -> str:
    """Return what a state's input and output have in common. A model's only cache may be named just past."""
    return ENDS.sub("", name.lower()) or ("cache" if name.lower().startswith(("past", "present")) else "")


def _fits(output: Port, given: Port) -> bool:
    return output.element_type == given.element_type and output.may_have_shape_of(given)
