"""The sides that a command runs, with the defaults filled in."""

from dataclasses import dataclass

from ..options import DEFAULT_REFERENCE, NO_REFERENCE, Options
from ..standalone.plugins import installed_plugins
from . import machine, sides
from .sides import Side


@dataclass(frozen=True)
class Plan:
    reference: Side | None
    targets: list[Side]  # tried in turn until one fails; none with --check
    optional: list[Side]  # the targets that are skipped if they do not load
    notes: list[str]


def plan(options: Options) -> Plan:
    targets, optional, notes = [], [], []
    if options.target is not None:
        targets = [sides.parse(options.target).inheriting()]
    elif options.check is None:
        plugins = installed_plugins()
        if machine.nvidia_gpu():
            optional = [Side(name).inheriting() for name in ("tensorrt", *plugins)]
            targets = [Side("cuda").inheriting(), *optional]
        else:
            optional = [Side(name).inheriting() for name in plugins]
            targets = [*optional, Side("cpu").inheriting()]
            notes = [f"No NVIDIA GPU was found, so the target is {'a plugin, or else ' * bool(plugins)}cpu,opt=all."]
    if options.reference is None:  # it needs the target's custom operators to run the model at all
        libraries = [("ops", library) for target in targets for library in target.ops]
        return Plan(sides.parse(DEFAULT_REFERENCE).with_settings(libraries), targets, optional, notes)
    wanted = options.reference.strip().lower() != NO_REFERENCE
    return Plan(sides.parse(options.reference) if wanted else None, targets, optional, notes)
