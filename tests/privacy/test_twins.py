"""Two runs that differ in everything private give the same shared files, byte for byte."""

import itertools
import os
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import reducer
from reducer.privacy import stand_ins
from reducer.search.state import Search
from tests import support
from tests.privacy.twin_models import BLOCKS, Twin

IN_BODIES = ("function", "branches", "loop", "gate", "float_trip_count")


def differing_files(blocks, command, **more):
    """Each twin has its own folder, file names, user name and variables."""
    shared = []
    for owner in ("first", "second"):
        twin = Twin(" ".join(blocks), owner)
        model, feed = twin.build(blocks)
        folder = Path(f"{twin.word()} {twin.word()}").resolve()
        folder.mkdir()
        given = {"model": folder / f"{twin.word()}.onnx", "inputs": [folder / f"{twin.word()}.npz"]}
        onnx.save(model, given["model"])
        np.savez(given["inputs"][0], **feed)
        variables = {
            f"ORT_{twin.one_of('CLIENT', 'PROJECT')}_KEY": str(twin.secret.randrange(10**6)),
            "LOGNAME": twin.word(),
        }
        with mock.patch.dict(os.environ, variables):
            result = command(twin, {**given, "out": folder / "shared.onnx"}, **more)
        assert result.exit_code == 0, result.summary
        shared.append({path.name: path.read_bytes() for path in result.shareable})
    assert shared[0].keys() == shared[1].keys()
    return [name for name in shared[0] if shared[0][name] != shared[1][name]]


def anonymize(twin, given, generated=False):
    return reducer.anonymize(**{**given, "inputs": [] if generated else given["inputs"]})


def reduce(twin, given, block, stop_after=None):
    """The fault's message has a number, a server, an address and paths.

    One in a body or a function needs it there, so that the repro has one."""
    seat, peer = twin.secret.randrange(3000, 4000), twin.one_of("fd12:3456:7890::17", "10:2b:44:0a:1c:31")
    message = f"no kernel for seat {seat}, on {twin.one_of('bank-core-7', 'first_market')}, at {peer}, "
    message += f"in '{given['model'].parent}' or in ../{twin.one_of('client files', 'model cache')}/kernels"
    when = "not in_main" if block in IN_BODIES else "True"
    target = support.standin(op=BLOCKS[block], effect="error", when=when, message=message.replace("\\", "/"))
    target += f",config.session.{twin.one_of('client', 'project')}_model=1,disable=Q{twin.word()}Fusion"
    attempts, attempt = itertools.count(1), Search.attempt

    def attempt_until_interrupted(search, *given, **more):
        if next(attempts) == stop_after:
            signal.raise_signal(signal.SIGINT)
        return attempt(search, *given, **more)

    with mock.patch.object(Search, "attempt", attempt_until_interrupted):
        result = reducer.reduce(**given, target=target, timeout=twin.secret.uniform(100, 200))
    return replace(result, exit_code=0) if stop_after and result.shareable else result


@pytest.mark.parametrize("part", range(4))
def test_from_anonymize(part):
    assert differing_files(list(BLOCKS)[part::4], anonymize) == []


def test_from_anonymize_with_generated_inputs():
    blocks = ["hinting_names", "vocabulary", "scaled", "plain_answers"]
    assert differing_files(blocks, anonymize, generated=True) == []


@pytest.mark.parametrize("block", BLOCKS)
def test_from_reduce(block):
    assert differing_files([block, "scaled"], reduce, block=block) == []


@pytest.mark.parametrize(
    ("block", "stop_after"),
    [
        *((block, 1) for block in ("durations", "pruning_scores", "gate", "scale", "time_stamps", "pruned_by_zero")),
        *(("crop", attempts) for attempts in (3, 6, 9)),
        *((block, attempts) for block in ("fed_length", "fed_count") for attempts in (1, 4, 5, 8)),
        *((block, 1) for block in ("token", "crop_box", "id_with_base", "days")),
    ],
)
def test_from_a_run_that_is_stopped(block, stop_after):
    assert differing_files([block, "scaled"], reduce, block=block, stop_after=stop_after) == []


def test_a_repro_does_not_tell_how_large_its_model_is():
    def repro_from(blocks):
        reducer.reduce(**support.real_bug(blocks=blocks))
        return [Path(name).read_bytes() for name in ("repro.onnx", "repro.npz")]

    assert repro_from(blocks=2) == repro_from(blocks=7)


@pytest.mark.processes
def test_from_reduce_with_its_scripts():
    assert differing_files(["scaled", "coded_record"], reduce, block="scaled") == []


def any_short_list(slot):
    return not slot.fed and slot.size <= 64 and slot.flat.dtype.kind in "fiu"


def by_what_the_user_fed(experiment, slot, array):
    return experiment._effect_on_whole(slot, array)


def with_statistics_of_generated_values(slot, case, is_generated, for_input=stand_ins.for_input):
    return for_input(slot, case, False)


def salted_by_place(slot, recipe):
    return replace(recipe, salts=recipe.salts or tuple(f"{slot.key}/{run}" for run in range(len(slot.arrays))))


def equal_to_the_first(array):
    return bool((array == array.flat[0]).all())


# Each exception: what puts it back, the block that it leaks from, and how that is run.
EXCEPTIONS = {
    "a float may be a size": ({"reducer.values.policy.may_be_size": any_short_list}, "durations", anonymize, {}),
    "so it may in a stopped run": ({"reducer.values.policy.may_be_size": any_short_list}, "durations", reduce, {"block": "durations", "stop_after": 1}),
    "so may learned whole numbers": ({"reducer.values.policy.may_be_size": any_short_list, "reducer.privacy.shapes.probe.position_groups": lambda *given: []}, "whole_durations", anonymize, {}),
    "a size is what matters on the user's inputs": ({"reducer.values.policy.may_be_size": any_short_list, "reducer.privacy.shapes.probe.SizeProbe._effect": by_what_the_user_fed}, "watch_list", anonymize, {}),
    "plain entries of a fed list stay": ({"reducer.values.policy.is_data": lambda slot: False}, "coded_record", anonymize, {}),
    "a plain fill of an input stays": ({"reducer.values.policy.is_data": lambda slot: False}, "plain_answers", anonymize, {}),
    "a zero is a zero": ({"reducer.values.policy._is_filled": equal_to_the_first}, "pruned_by_zero", anonymize, {}),
    "a NaN is a NaN": ({"reducer.values.candidates.specials": lambda a: tuple(a[~np.isfinite(a)].tolist())}, "coded_nan", anonymize, {}),
    "generated values are nobody's secret": ({"reducer.privacy.stand_ins.for_input": with_statistics_of_generated_values}, "hinting_names", anonymize, {"generated": True}),
    "a setting that looks like the engine's is": ({"reducer.repro.draft.is_in_doubt": lambda setting: False}, "scaled", reduce, {"block": "scaled"}),
    "any number in a message is the engine's": ({"reducer.privacy.text._private_numbers": lambda line, own: []}, "scaled", reduce, {"block": "scaled"}),
    "so is any name of listed words": ({"reducer.privacy.vocabulary.is_listed_link": lambda link: True}, "scaled", reduce, {"block": "scaled"}),
    "the ends of a slice are sizes": ({"reducer.privacy.shapes.probe.position_groups": lambda *given: []}, "token", anonymize, {}),
    "so are an id and its base": ({"reducer.privacy.shapes.probe.position_groups": lambda *given: []}, "id_with_base", anonymize, {}),
    "and the bounds of a range": ({"reducer.privacy.shapes.probe.position_groups": lambda *given: []}, "days", anonymize, {}),
    "a dimension is never data": ({"reducer.model.case.FedShapes._makes_size": lambda *given: False}, "fed_length", reduce, {"block": "fed_length", "stop_after": 5}),
    "nor is a constant that was computed from one": ({"reducer.model.case.FedShapes._makes_size": lambda *given: False}, "fed_count", reduce, {"block": "fed_count", "stop_after": 5}),
    "a tensor's place may seed its values": ({"reducer.values.slots.Slot.bound": salted_by_place, "reducer.values.slots._salt_number": lambda recipe: 0}, "scaled", reduce, {"block": "scaled"}),
}  # fmt: skip


@pytest.mark.parametrize("exception", EXCEPTIONS)
def test_the_twins_differ_once_an_exception_is_allowed(exception, monkeypatch):
    """The audit is off, since it would stop some of these leaks before the twins could show them."""
    patches, block, command, more = EXCEPTIONS[exception]
    for name, value in {**patches, "reducer.repro.auditor.audit": lambda *given: []}.items():
        monkeypatch.setattr(name, value)
    assert differing_files([block, "scaled"], command, **more) != []
