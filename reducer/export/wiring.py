"""List the ways in which the owner may have called their module with the export's inputs, the likeliest first.

A wiring is one such call, as Python. The worker evaluates that text, and reports show it.
"""

import itertools
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_PARAMETERS = 12  # later parameters get an input only by its name
MOST_SHUFFLED = 4  # more inputs than this are not tried in every order
MOST_PLACEMENTS = 24
MOST_GROUPINGS = 128
RESERVED = ("model", "torch", "self", "result")  # names that our own lines use


class Parameter(NamedTuple):
    name: str
    kind: str  # as `inspect` names it
    is_required: bool
    flag: bool | None  # the default, if that is True or False


@dataclass(frozen=True)
class Wiring:
    """A wiring is a call of `model`. Its arguments are Python, in which each input has the name from `variables`."""

    arguments: tuple[str, ...] = ()
    keywords: tuple[tuple[str, str], ...] = ()
    is_by_name: bool = False  # each input goes to the parameter of its own name
    placed: tuple[tuple[str, str], ...] = ()  # the parameters that get inputs, where that is known

    def code(self, callee: str = "model") -> str:
        named = [f"{key}={value}" if _is_name(key) else f"**{{{key!r}: {value}}}" for key, value in self.keywords]
        return f"{callee}({', '.join([*self.arguments, *named])})"


class Forward:
    """A Forward holds the signature of a module's `forward`, and makes the wirings that fit it."""

    def __init__(self, parameters: Sequence[Mapping[str, Any]]) -> None:
        every = [Parameter(**one) for one in parameters]
        self.named = [one for one in every if not one.kind.startswith("VAR_")]
        self.names = [one.name for one in self.named]
        self.takes_keywords = any(one.kind == "VAR_KEYWORD" for one in every)

    def wirings(self, inputs: Mapping[str, str], keys: Sequence[str] = ()) -> Iterator[Wiring]:
        """Yield wirings, some more than once. `inputs` maps each input's name, in the export's order, to its Python.

        The `keys` are those that the module was seen to look up in a dict.
        """
        if inputs.keys() <= set(self.names):
            yield self._call(inputs, is_by_name=True)
            return
        if self.takes_keywords and (not self.names or not inputs.keys().isdisjoint(self.names)):
            yield self._call(inputs)
        placements = self._placements(inputs)
        yield from map(self._call, placements[:1])
        yield Wiring(tuple(inputs.values()))
        yield from map(self._call, placements)
        yield from map(self._call, self._in_containers(inputs, keys))
        yield from map(self._call, itertools.islice(self._in_groups(list(inputs.values())), MOST_GROUPINGS))
        if self.takes_keywords:
            yield self._call(inputs)
        if len(inputs) <= MOST_SHUFFLED:
            yield from map(Wiring, itertools.permutations(inputs.values()))

    def with_other_flags(self, wiring: Wiring) -> Iterator[Wiring]:
        """Yield the same call with one of the arguments that an export freezes set the other way."""
        placed = dict(wiring.placed)
        for one in (one for one in self.named if placed and one.name not in placed):
            if one.flag is not None:
                yield self._call({**placed, one.name: str(not one.flag)}, wiring.is_by_name)
            elif one.is_required:
                for stand_in in ("True", next(iter(placed.values()))):
                    yield self._call({**placed, one.name: stand_in}, wiring.is_by_name)

    def _placements(self, inputs: Mapping[str, str]) -> list[dict[str, str]]:
        """Return ways to give each input a parameter. Tracing drops unused inputs, so parameters may be left out."""
        names = self.names[: max(MOST_PARAMETERS, len(inputs))]
        orders, alike = list(itertools.combinations(names, len(inputs))), _by_likeness(list(inputs), self.names)
        orders += [tuple(alike[name] for name in inputs)] if len(alike) == len(inputs) else []
        required = {one.name for one in self.named if one.is_required}
        orders.sort(key=lambda order: (-sum(map(_likeness, inputs, order)), len(required - set(order))))
        return [dict(zip(order, inputs.values())) for order in orders[:MOST_PLACEMENTS]]

    def _in_containers(self, inputs: Mapping[str, str], keys: Sequence[str]) -> Iterator[dict[str, str]]:
        """Yield ways to give some inputs a parameter each, and the rest to one parameter, as a cache or a batch is."""
        names = list(inputs)
        by_name = {name: name for name in names if name in self.names}
        leading = (dict(zip(names[:count], self.names)) for count in range(min(len(names), len(self.names), 4)))
        for single in (by_name, *leading):
            rest = [name for name in names if name not in single]
            free = [name for name in self.names if name not in single.values()]
            free.sort(key=lambda parameter: -sum(_likeness(name, parameter) for name in rest))
            placed = {parameter: inputs[name] for name, parameter in single.items()}
            for parameter in free[:2]:
                for container in _containers({name: inputs[name] for name in rest}, parameter, keys):
                    yield {**placed, parameter: container}

    def _in_groups(self, values: Sequence[str]) -> Iterator[dict[str, str]]:
        """Yield ways to give the first parameters the inputs in order, some of them several at once, as a list."""
        for count in range(min(len(values) - 1, len(self.names)), 1, -1):
            for cuts in itertools.combinations(range(1, len(values)), count - 1):
                groups = [values[start:end] for start, end in itertools.pairwise((0, *cuts, len(values)))]
                yield dict(
                    zip(self.names, (group[0] if len(group) == 1 else f"[{', '.join(group)}]" for group in groups))
                )

    def _call(self, placed: Mapping[str, str], is_by_name: bool = False) -> Wiring:
        """Return the call that gives these parameters these values, and None to others that have no default."""
        values = {**{one.name: "None" for one in self.named if one.is_required}, **placed}
        in_order = itertools.takewhile(lambda one: one.name in values and one.kind != "KEYWORD_ONLY", self.named)
        arguments = tuple(values.pop(one.name) for one in list(in_order))
        return Wiring(arguments, tuple(values.items()), is_by_name, tuple(placed.items()))


def _containers(inputs: Mapping[str, str], parameter: str, keys: Sequence[str]) -> Iterator[str]:
    """Yield these inputs as a list, as dicts, and as a list of pairs, of triples or of fours."""
    values = list(inputs.values())
    yield f"[{', '.join(values)}]"
    own = [re.sub(rf"^{re.escape(parameter)}[._/]", "", name) for name in inputs]  # dynamo joins the two names
    key_of = _by_likeness(own, keys)
    likely = [key_of.get(name, name) for name in own]
    for order in itertools.permutations(likely) if len(keys) == len(own) <= MOST_SHUFFLED else [likely]:
        yield "{" + ", ".join(f"{key!r}: {value}" for key, value in zip(order, values)) + "}"
    for size in (size for size in (2, 3, 4) if values and len(values) % size == 0):
        groups = (", ".join(values[start : start + size]) for start in range(0, len(values), size))
        yield "[" + ", ".join(f"({group})" for group in groups) + "]"


def _by_likeness(inputs: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Give each input the name that it is called after. The other inputs get the free names in order."""
    chosen: dict[str, str] = {}
    for ours, theirs in sorted(itertools.product(inputs, names), key=lambda pair: -_likeness(*pair)):
        if ours not in chosen and theirs not in chosen.values():
            chosen[ours] = theirs
    return chosen


def _likeness(name: str, parameter: str) -> int:
    """Return 2 for an input that has the parameter's name, 1 if the two share a word, and else 0."""
    if re.sub(r"\.\d+$", "", name) == parameter:  # tracing numbers a name that it uses twice
        return 2
    ours, theirs = (set(re.findall(r"[a-z]{2,}", text.lower())) - {"input", "inputs"} for text in (name, parameter))
    return int(not ours.isdisjoint(theirs))


def variables(names: Sequence[str]) -> dict[str, str]:
    """Return a Python name for each input. It is the input's own name where that will do."""
    found: dict[str, str] = {}
    for name in names:
        variable = re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_0123456789") or "x"
        while not _is_name(variable) or variable in (*RESERVED, *found.values()):
            variable += "_"
        found[name] = variable
    return found


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)
