"""Parse --state, which names the outputs that come back as inputs in the next run."""

import re
from collections.abc import Iterable

from onnx import GraphProto

from ..errors import UsageError
from .inputs import Port, find_port, ports

# The pieces of a name that tell a state's input from its output, as in h_in and h_out, h0 and hn, or
# past_key_values.3.key and present.3.key.
ENDS = re.compile(r"past_key_values|past|present|new|next|prev(ious)?|(in|out)(put)?|(?<=\b[hc])[0n]\b|[\W_]")


def parse(specs: Iterable[str], main: GraphProto) -> dict[str, str]:
    """Return, for each input in the specs, the output that feeds it."""
    inputs, outputs = ports(main.input), ports(main.output)
    state: dict[str, str] = {}
    for spec in specs:
        if "=" not in spec:
            raise UsageError(f"--state '{spec}' names no input; write it as OUTPUT=INPUT")
        first, _, second = (part.strip() for part in spec.partition("="))
        if first in inputs and second in outputs and first not in outputs:
            raise UsageError(f"--state '{spec}' is the wrong way round; write {second}={first}")
        output, given = find_port(first, outputs), find_port(second, inputs)
        if not _fits(output, given):
            raise UsageError(f"--state '{spec}' does not fit: {output}, but {given}")
        if state.setdefault(given.name, output.name) != output.name:
            raise UsageError(f"--state feeds '{given.name}' from two outputs; keep one")
    return state


def likely(main: GraphProto) -> list[str]:
    """Return --state specs for the outputs and inputs that look like a state, by their types, shapes and names."""
    by_stem = {_stem(port.name): port for port in ports(main.input).values() if _stem(port.name)}
    pairs = [(output, by_stem.get(_stem(output.name))) for output in ports(main.output).values()]
    return [f"{output.name}={given.name}" for output, given in pairs if given and _fits(output, given)]


def _stem(name: str) -> str:
    return ENDS.sub("", name.lower())


def _fits(output: Port, given: Port) -> bool:
    return output.element_type == given.element_type and output.may_have_shape_of(given)
