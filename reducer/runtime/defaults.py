"""Choose the sides that a command runs, and fill in the defaults."""

from dataclasses import dataclass, field, replace

from ..errors import UsageError
from ..options import NO_REFERENCE, Options
from ..standalone.settings import FEEDING_KEYS, installed_plugins
from . import machine, providers, side_settings, sides
from .sides import Check, Side


@dataclass(frozen=True)
class Plan:
    """A Plan holds the reference and the targets of one command."""

    reference: Side | None
    targets: list[Side]  # tried in turn until one fails
    optional: list[Side] = field(default_factory=list)  # the targets that are skipped if they do not load
    notes: list[str] = field(default_factory=list)

    @property
    def sides(self) -> list[Side]:
        return [self.reference, *self.targets] if self.reference else self.targets

    @property
    def required_target(self) -> Side:
        """This is the first target that is not optional, so it must start."""
        return next(side for side in self.targets if side not in self.optional)

    @property
    def recording(self) -> list[Side]:
        """These sides record the values at cuts: the CPU, and then the reference for what the CPU cannot run.

        A reference on the CPU does both jobs, which saves a process.
        """
        cpu = _with_custom_operators(sides.parse(providers.DEFAULT_REFERENCE), self.sides)
        if self.reference is None or not self.reference.engine.records:
            return [cpu]
        reference = side_settings.for_any_model(self.reference).unoptimized().without(FEEDING_KEYS)
        return [reference] if reference.provider == providers.CPU else [cpu, reference]


def plan(options: Options) -> Plan:
    """Return the sides for these options. Raise UsageError if the options do not go together."""
    if options.check is not None:
        chosen = Plan(None, [Check(options.check, options.match).side])
    elif options.target is not None:
        chosen = Plan(None, [sides.parse(options.target).inheriting()])
    else:
        chosen = _whatever_this_machine_has()
    chosen = replace(chosen, reference=_reference(options.reference, chosen.targets))
    if (options.state or options.generate) and any(side.threads > 1 for side in chosen.sides):
        flag = "--generate" if options.generate else "--state"
        raise UsageError(f"{flag} runs its steps one after the other, so it does not go with threads=")
    if options.generate and chosen.reference is None:
        raise UsageError("--generate takes the true text from the reference, so there has to be one")
    if options.original and chosen.reference is None:
        raise UsageError("--original is run on the reference, so there has to be one")
    if options.ratio:
        _refuse_what_cannot_be_measured(chosen)
    return chosen


def _refuse_what_cannot_be_measured(chosen: Plan) -> None:
    if chosen.reference is None:
        raise UsageError("--slower and --memory measure the target against the reference, so there has to be one")
    for side in chosen.sides:
        if not side.engine.can_be_measured or side.build_only:
            raise UsageError(f"'{side}' cannot be measured; --slower and --memory take ONNX Runtime and OpenVINO")
        if side.threads > 1:
            raise UsageError(
                "threads= is for concurrent callers, which are not measured; cores=N sets the threads of a run"
            )


def plan_without_search(options: Options) -> Plan:
    """Return the sides for a command that runs a target only if the user names one."""
    return plan(options) if options.target else Plan(_reference(options.reference, []), [])


def _whatever_this_machine_has() -> Plan:
    """Return a plan with the default targets, which depend on the GPU and the installed plugins."""
    plugins = [Side(name).inheriting() for name in installed_plugins()]
    if machine.nvidia_gpu():
        optional = [Side("tensorrt").inheriting(), *plugins]
        return Plan(None, [Side("cuda").inheriting(), *optional], optional)
    target = "a plugin, or else cpu,opt=all" if plugins else "cpu,opt=all"
    note = f"No NVIDIA GPU was found, so the target is {target}."
    return Plan(None, [*plugins, Side(providers.CPU).inheriting()], plugins, [note])


def _reference(text: str | None, targets: list[Side]) -> Side | None:
    """Return the side that --reference names, or the default one. Return None if the user wants no reference."""
    if text is None:
        return _with_custom_operators(sides.parse(providers.DEFAULT_REFERENCE), targets)
    if text.strip().lower() == NO_REFERENCE:
        return None
    side = sides.parse(text)
    if side.build_only:
        raise UsageError("a reference has to run the model; leave build_only=1 to the --target")
    return side.inheriting()


def _with_custom_operators(side: Side, others: list[Side]) -> Side:
    """Return the side with the operator libraries of the others, without which it could not run the model."""
    libraries = dict.fromkeys(library for other in others for library in other.ops)
    return side.with_settings(("ops", library) for library in libraries)
