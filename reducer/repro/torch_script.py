"""Turn the steps on which an exporter fails into repro.py and repro.md: list what they tell, verify, and audit them."""

import getpass
import math
import re
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..errors import NotShareable
from ..explain.findings import TorchRepro
from ..export import narrow
from ..export.narrow import Narrowing
from ..export.program import Code, Input, Program, literal
from ..job import Job
from ..privacy import receipt, vocabulary
from ..privacy.audit import Allowed, Secrets, audit, literals
from ..privacy.receipt import Item
from ..privacy.text import GAP
from ..report import own_words, torch_repro, wording
from ..runtime import witness
from ..values import policy

MOST_LINES = 60  # of an error
QUOTED_FILE = re.compile(r'File "([^"]*)"')
PATH = re.compile(r"""(?:\b[A-Za-z]:\\|(?<![\w:/.>\])])/)[^\s'"`]*[/\\][^\s'"`]*""")
IN_A_PACKAGE = re.compile(
    r".*[/\\]((?:torch|onnx|onnx_ir|onnxscript|onnxruntime|sympy)[/\\].*\.(?:py|cc|cpp|h)(?::\d+)?)"
)
RELEASE = re.compile(r"\d+(\.\d+)+((a|b|rc|\.dev)\d+)?(\+(cpu|cu\d+|rocm[\d.]+)$)?")  # a private build's tag stays out


class SharedScript(NamedTuple):
    repro: TorchRepro
    files: dict[str, bytes]  # by suffix
    receipt: Sequence[Item]


def prepare_interpreter(job: Job, is_dynamo: bool) -> None:
    """Start the Python that will verify the script, since it takes seconds to import PyTorch."""
    assert job.module
    job.pool.prepare(witness.torch_interpreter(job.module.python, is_dynamo))


def make_repro(
    job: Job, found: Narrowing, second_engine: str, secrets: Secrets, has_sizes_from_data: bool
) -> SharedScript:
    """Return the shared files for a narrowing's best program. Raise NotShareable with the reason if there are none."""
    if job.control.should_stop():
        raise NotShareable("it was stopped before a repro could be verified")
    if job.options.allow_real_values:
        found.write_out_real_values()
    program, export = found.best, found.latest
    assert export
    if not all(one.operand.draw for one in program.inputs.values()):
        flag = "" if job.options.allow_real_values else "; --allow-real-values publishes those of a small tensor"
        raise NotShareable(f"the failure needs your own values{flag}")
    items = [*_items_of_arguments(found, has_sizes_from_data), *_items_of_tensors(program, has_sizes_from_data)]
    real = [f"{item.what}={','.join(item.texts[:4])}" for item in items if item.reason == policy.REAL]
    if real and not job.options.allow_real_values:
        raise NotShareable(f"the failure needs your own {wording.some(real, 3)}; --allow-real-values publishes that")
    repro = TorchRepro(
        program.source(),
        found.exporter,
        program.function_names,
        export.kernels,
        export.status,
        export.raised.kind if export.raised else "",
        second_engine,
        receipt.summarize(program.function_names, items, len(program.steps)),
        is_known_limit=any(
            not any(one is not None for one in step.results) and not step.works_in_place for step in program.steps
        ),
    )
    repro = _verify(job, repro)
    files = {".py": torch_repro.script(repro).encode(), ".md": torch_repro.issue(repro).encode()}
    _audit(files, repro, found, items, secrets)
    return SharedScript(repro, files, items)


def _items_of_arguments(found: Narrowing, has_sizes_from_data: bool) -> Iterator[Item]:
    for step in found.best.steps:
        for name, argument in (
            *((f"argument {at}", one) for at, one in enumerate(step.arguments)),
            *step.keywords.items(),
        ):
            for leaf in narrow.leaves(Program([replace(step, arguments=[argument], keywords={})], ())):
                values = np.array([literal(leaf) if leaf is None or isinstance(leaf, Code) else leaf])
                yield Item(step.name, name, _reason_for(leaf, found, has_sizes_from_data), values)


def _reason_for(leaf: Any, found: Narrowing, has_sizes_from_data: bool) -> str:
    """Return why an argument may stay. docs/privacy.md has the same rules for an ONNX model."""
    if isinstance(leaf, str):
        return policy.REAL if found.is_own_text(leaf) else policy.SETTING
    if isinstance(leaf, float):
        return policy.PUBLIC if math.isnan(leaf) or policy.is_public(np.array(leaf)) else policy.REAL
    if type(leaf) is not int or abs(leaf) <= policy.SMALL:
        return policy.SETTING
    if policy.is_open_end(leaf) or policy.is_public(np.array(leaf)):
        return policy.PUBLIC
    return policy.SIZE if not has_sizes_from_data and found.is_size(leaf) else policy.REAL


def _items_of_tensors(program: Program, has_sizes_from_data: bool) -> Iterator[Item]:
    for one in program.inputs.values():
        operand = one.operand
        yield Item(one.name, operand.type, receipt.SHAPE, np.array(operand.shape, int))
        for axis, size in enumerate(operand.shape if has_sizes_from_data else ()):
            if size > 2 and size not in narrow.PLAIN_SIZES:
                yield Item(one.name, f"size of axis {axis}", policy.REAL, np.array([size]))
        if _is_written_out(one):
            yield Item(one.name, "values", policy.REAL, np.ravel(operand.values))
        elif not any(
            draw in (operand.draw, operand.draw.partition(").to(")[0][1:]) for draw in narrow.PLAINEST_DRAWS.values()
        ):
            yield Item(one.name, "its range", receipt.STATISTIC, np.array([operand.draw]))


def _is_written_out(one: Input) -> bool:
    return one.operand.draw.startswith("torch.tensor(")


def _verify(job: Job, repro: TorchRepro) -> TorchRepro:
    """Run the script alone in a new process, and return the repro with what it has printed there."""
    assert job.module
    printed = witness.run_torch_script(torch_repro.script(repro), job.module.python, repro.exporter.is_dynamo, job.pool)
    versions = re.search(rf"^{torch_repro.VERSIONS} (.*)", printed, re.MULTILINE)
    result = re.search(rf"^{torch_repro.RESULT}\n(.*)^REPRODUCED$", printed, re.MULTILINE | re.DOTALL)
    if not versions or not result:
        last_line = printed.strip().rpartition("\n")[2][:200]
        raise NotShareable(f"its script does not show the failure in a new process ({last_line})")
    words = versions[1].split()
    releases = {name: release[0] for name, text in zip(words[::2], words[1::2]) if (release := RELEASE.match(text))}
    return replace(repro, result=f"{_without_paths(result[1], job.options.forbid)}\nREPRODUCED", versions=releases)


def _without_paths(printed: str, forbidden: Sequence[str]) -> str:
    """Return a script's output without what tells of this machine. The process never saw the user's model."""

    def public(path: str) -> str:
        if inside := IN_A_PACKAGE.fullmatch(path):
            return inside[1].replace("\\", "/")
        return "repro.py" if path.endswith("repro.py") else GAP

    text = QUOTED_FILE.sub(lambda found: f'File "{public(found[1])}"', re.sub(r"\x1b\[[0-9;]*m", "", printed))
    text = re.sub(r"\b0x[0-9a-f]{6,}", GAP, PATH.sub(lambda found: public(found[0]), text))
    # A gap for a single common word would spell that word out, since anybody can run the script.
    of_machine = [name for name in (socket.gethostname(), _user()) if vocabulary.parts(name) != [name.lower()]]
    for word in filter(None, (*of_machine, *(word.strip() for word in forbidden))):
        text = re.sub(re.escape(word), GAP, text, flags=re.IGNORECASE)
    return "\n".join(text.strip().splitlines()[-MOST_LINES:])


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def _audit(
    files: dict[str, bytes], repro: TorchRepro, found: Narrowing, items: Sequence[Item], secrets: Secrets
) -> None:
    """Raise NotShareable if the files hold anything of the user's that the receipt does not list.

    The names of functions and of their arguments are PyTorch's, since the script has run without the user's code.
    """
    assert found.latest
    ours = own_words.of_torch_repro()
    listed = [text for item in items for text in item.texts]
    counts = [str(math.prod(one.operand.shape)) for one in found.best.inputs.values()]
    called = [text for step in found.best.steps for text in (step.function, *step.keywords)]
    texts = [*listed, *called, *repro.kernels, repro.error_kind, repro.second_engine, repro.result, *repro.versions]
    numbers = [item.values for item in items if item.values.dtype.kind != "U"]
    allowed = Allowed({}, [*found.latest.wanted, *found.latest.got, *numbers], texts, {".py": ours, ".md": ours})
    hits = audit({f"repro{suffix}": content for suffix, content in files.items()}, secrets, allowed)
    hits += literals.find(repro.source, [*narrow.PLAINEST_DRAWS.values(), "cpu", "1", *listed, *counts])
    if hits:
        raise NotShareable(f"the audit found {wording.some(hits, 3)}")


def secrets_of(job: Job, names: Sequence[str], arrays: Sequence[np.ndarray]) -> Secrets:
    """Return what the audit looks for: these names of modules, classes and inputs, these tensors, and paths."""
    assert job.module
    file = job.module.source.path
    paths = [job.pool.folder, job.module.python, *([file.resolve(), file.resolve().parent, file.name] if file else [])]
    words = [word for name in names for word in (name, *name.split("."))]
    return Secrets(onnx.ModelProto(), Path(), (), arrays, [*words, *map(str, paths)], job.options.forbid)
