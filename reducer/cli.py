"""Parse the command line, run the command, and print its result."""

import argparse
import gc
import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from .errors import UsageError
from .result import Result, Verdict, result_of
from .runtime.providers import DEFAULT_REFERENCE, GRAMMAR
from .standalone.processes import print_any_character
from .version import __version__

REDUCE_EPILOG = f"""{GRAMMAR}
other commands, each with its own --help:
  ortreduce compare MODEL --inputs FOLDER       check every sample, as a gate in CI
  ortreduce anonymize MODEL --out PUBLIC.onnx   share a whole model without its weights and names
  ortreduce bisect repro.onnx                   find the releases that brought and fixed a bug
  ortreduce capture -- python app.py            save a program's real inputs and settings

exit status: 0 repro written, 1 nothing to reduce, 2 bad input, 3 no shareable repro,
4 bug in ortreduce, 130 interrupted
"""
GARBAGE_THRESHOLD = 50_000  # objects; with Python's default, collecting takes a tenth of the time of our imports
JSON_HELP = "print the findings as JSON, and all else to stderr"
MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
REPEATED: dict[str, Any] = {"action": "append", "default": []}


def ratio(text: str) -> float:
    """Read a ratio, which people also write as 2x."""
    try:
        return float(text.strip().lower().rstrip("x×"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is no ratio; write 1.5 for 50% more than the reference") from None


FLAGS: dict[str, dict[str, Any]] = {
    "--inputs": {
        **MANY,
        "default": None,
        "metavar": "SPEC",
        "help": ".npz, .json, a folder of samples, NAME=FILE or NAME=[1,2]; default: generated",
    },
    "--shape": {**REPEATED, "dest": "shapes", "metavar": "NAME=1x3x512x256", "help": "the shape of a generated input"},
    "--observed": {**MANY, "metavar": "SPEC", "help": "the outputs that your program saved, to compare with ours"},
    "--reference": {
        "metavar": "SIDE",
        "help": f"the way of running it that you trust, or none; default: {DEFAULT_REFERENCE}",
    },
    "--target": {"metavar": "SIDE", "help": "the way of running it that goes wrong"},
    "--check": {
        "metavar": "COMMAND",
        "help": "your own program as the target, with {model}, {inputs} or {raw}, and {outputs} if we are to compare",
    },
    "--match": {"metavar": "REGEX", "help": "count a failure of --check only if its output matches"},
    "--fix": {"metavar": "FIXED.onnx", "help": "also write your model, changed so that it is right on the target"},
    "--original": {
        "metavar": "MODEL",
        "help": "what this model was made from: an .onnx file, or PyTorch's as MODEL.pt2 or FILE.py:FUNCTION",
    },
    "--torch-python": {"metavar": "PATH", "help": "the interpreter that runs a PyTorch --original"},
    "--exporter": {"metavar": "dynamo|trace", "help": "for a MODEL that is FILE.py:FUNCTION; default: dynamo"},
    "--opset": {"type": int, "metavar": "N", "help": "the opset of that export; default: the exporter's"},
    "--state": {
        **REPEATED,
        "metavar": "OUTPUT=INPUT",
        "help": "feed each side its own last OUTPUT; both may hold a *; repeatable",
    },
    "--generate": {
        "type": int,
        "metavar": "N",
        "help": "for a decoder: each side writes N tokens, and we compare the texts",
    },
    "--prompt": {
        **REPEATED,
        "metavar": "TEXT",
        "help": "gives input_ids, through the model's tokenizer.json; repeatable",
    },
    "--metric": {
        **REPEATED,
        "metavar": "[OUTPUT=]KIND:LIMIT",
        "help": "when the model is right: max, cosine, top1, kl or rank, as in top1:0.99, or FILE.py:FUNCTION",
    },
    "--outputs": {**MANY, "metavar": "NAME", "help": "judge only these outputs"},
    "--mask": {**REPEATED, "metavar": "OUTPUT=INPUT", "help": "ignore the positions where that input is 0"},
    "--padding": {**REPEATED, "metavar": "OUTPUT=INPUT", "help": "ignore the positions where that input is not 0"},
    "--class-axis": {**REPEATED, "metavar": "[OUTPUT=]AXIS", "help": "the axis along which the largest score wins"},
    "--threshold": {**REPEATED, "metavar": "[OUTPUT=]NUMBER", "help": "a score above it counts as a yes"},
    "--atol": {"type": float, "help": "your own absolute tolerance; any difference beyond it is reduced"},
    "--rtol": {"type": float, "help": "your own relative tolerance"},
    "--slower": {
        "type": ratio,
        "metavar": "RATIO",
        "help": "it fails if a steady run takes RATIO times as long as on the reference",
    },
    "--memory": {
        "type": ratio,
        "metavar": "RATIO",
        "help": "the same for its peak memory; memory that keeps growing fails too",
    },
    "--repeat": {"type": int, "default": 1, "metavar": "N", "help": "for a flaky failure: try each candidate N times"},
    "--timeout": {"type": float, "metavar": "SECONDS", "help": "when one run counts as a hang"},
    "--time-limit": {"type": float, "metavar": "SECONDS", "help": "stop searching then, and deliver the best so far"},
    "--jobs": {"type": int, "metavar": "N", "help": "try up to N candidates at once; --check needs it to try several"},
    "--seed": {"type": int, "default": 0, "metavar": "N", "help": "for synthetic values and generated inputs"},
    "--forbid": {**REPEATED, "metavar": "WORD", "help": "publish nothing if this word is in it; repeatable"},
    "--allow-real-values": {
        "action": "store_true",
        "help": "publish the real values that no others can stand in for",
    },
    "--allow-custom-ops": {"action": "store_true", "help": "publish the names of custom operators"},
    "--verbose": {"action": "store_true", "help": "print each stage and each candidate to stderr"},
}
GROUPS = {  # the sections of --help
    "what to feed it": ("--inputs", "--shape", "--state", "--generate", "--prompt"),
    "what to compare": ("--target", "--reference", "--check", "--match", "--original", "--torch-python", "--observed"),
    "how to export a PyTorch model": ("--exporter", "--opset"),
    "when it is right": (
        "--metric",
        "--outputs",
        "--mask",
        "--padding",
        "--class-axis",
        "--threshold",
        "--atol",
        "--rtol",
    ),
    "time and memory": ("--slower", "--memory"),
    "what to write": ("--out", "--fix", "--seed", "--json", "--verbose"),
    "a failure that hangs, comes and goes, or takes long": ("--timeout", "--repeat", "--time-limit", "--jobs"),
    "what may be shared": ("--forbid", "--allow-real-values", "--allow-custom-ops"),
}


class Command(NamedTuple):
    """This holds the help texts and the flags of one command."""

    usage: str
    description: str
    flags: list[str]
    epilog: str = GRAMMAR


COMMANDS = {
    "reduce": Command(
        "ortreduce MODEL [options]",
        "Reduce a model that fails in ONNX Runtime to a few nodes, without your weights, inputs or names.\n"
        "With no --target, each accelerator that loads is tried.",
        list(FLAGS),
        REDUCE_EPILOG,
    ),
    "compare": Command(
        "ortreduce compare MODEL [options]",
        "Run every sample on the reference and the target. Exit 0 if the model passes, and 1 if it fails.",
        [
            *("--inputs", "--shape", "--reference", "--target", "--original", "--state", "--atol", "--rtol"),
            *("--check", "--torch-python", "--metric", "--outputs", "--mask", "--timeout", "--seed", "--verbose"),
            *("--padding", "--class-axis", "--threshold", "--generate", "--prompt", "--slower", "--memory"),
        ],
    ),
    "anonymize": Command(
        "ortreduce anonymize MODEL --out PUBLIC.onnx [options]",
        "Replace every learned value and name in a whole model. Its architecture remains visible.\n"
        "With --target, say whether the failure survived.",
        [
            *("--inputs", "--shape", "--reference", "--target", "--seed", "--forbid"),
            *("--allow-real-values", "--allow-custom-ops", "--verbose"),
        ],
    ),
    "bisect": Command(
        "ortreduce bisect MODEL [options]",
        "Find the release of ONNX Runtime that brought a failure, and the one that fixed it. This downloads releases.\n"
        "The sides and inputs come from the .py and .npz files beside the model.",
        ["--inputs", "--reference", "--target", "--slower", "--memory", "--timeout", "--verbose"],
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _make_parser(command: str) -> _Parser:
    usage, description, flags, epilog = COMMANDS[command]
    parser = _Parser(
        "ortreduce" if command == "reduce" else f"ortreduce {command}",
        usage,
        description,
        epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break an abbreviation that someone relies on
    )
    or_module = ", or FILE.py:FUNCTION that returns a PyTorch module" if command == "reduce" else ""
    parser.add_argument("model", metavar="MODEL", help=f"an .onnx file{or_module}")
    taken = {flag: FLAGS[flag] for flag in flags} | {"--json": {"action": "store_true", "help": JSON_HELP}}
    if command == "reduce":
        taken["--out"] = {"default": "repro.onnx", "metavar": "repro.onnx", "help": "the other files go beside it"}
    elif command == "anonymize":
        taken["--out"] = {"required": True, "metavar": "PUBLIC.onnx", "help": "where to write the model"}
    for title, members in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in members:
            if flag in taken:
                group.add_argument(flag, **taken[flag])
    parser.add_argument("--version", action="version", version=f"ortreduce {__version__}")
    return parser


def _capture(words: Sequence[str]) -> Result:
    parser = _Parser(
        "ortreduce capture",
        "ortreduce capture [options] -- COMMAND ...",
        "Run a Python program, save the settings and inputs of each ONNX Runtime session that it makes, and print the "
        "command that reduces each.",
        allow_abbrev=False,
    )
    parser.add_argument("program", nargs="*", metavar="COMMAND", help="as you would type it, such as: python app.py")
    parser.add_argument("--out", default="private-capture", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--max-runs", type=int, default=16, metavar="N", help="for each session; default: %(default)s")
    parser.add_argument("--json", action="store_true", help=JSON_HELP)
    ours = _before_program(words)
    given = parser.parse_args(ours)
    from .commands import capture

    return capture.run([*given.program, *words[len(ours) + 1 :]], given.out, given.max_runs, quiet=given.json)


def _before_program(words: Sequence[str]) -> Sequence[str]:
    return words[: words.index("--")] if "--" in words else words


def _run(words: Sequence[str]) -> Result:
    if words and words[0] == "capture":
        return _capture(words[1:])
    command = "reduce"
    if words and words[0] in ("anonymize", "bisect", "compare"):
        command, *words = words
    arguments = vars(_make_parser(command).parse_args(words))
    del arguments["json"]
    from . import api

    return getattr(api, command)(**arguments)


def _replace_closed_streams() -> None:
    """Open the null device for each standard stream that is closed.

    In this order, each stream gets its own descriptor back, which a file or a worker's pipe would otherwise take.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(GARBAGE_THRESHOLD)
    _replace_closed_streams()
    print_any_character()
    try:
        result = _run(words)
    except UsageError as error:
        line = "".join(c if c.isprintable() else " " for c in str(error))
        result = result_of(Verdict.BAD_USAGE, f"ortreduce: {line}")
    except KeyboardInterrupt:
        result = result_of(Verdict.INTERRUPTED, "ortreduce: interrupted")
    except Exception:
        text = f"{traceback.format_exc()}ortreduce: this is a bug in ortreduce. The lines above may hold private names."
        result = result_of(Verdict.INTERNAL_ERROR, text)
    as_json = "--json" in _before_program(words)
    is_complaint = result.verdict in (Verdict.BAD_USAGE.key, Verdict.INTERRUPTED.key, Verdict.INTERNAL_ERROR.key)
    try:
        print(result.summary, file=sys.stderr if as_json or is_complaint else sys.stdout)
        if as_json:
            print(json.dumps(result.as_json(), indent=2))
        sys.stdout.flush()
    except OSError:  # nobody reads any more, but the exit status still counts
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # or Python would spend a tenth of a short run on collecting garbage as it exits
    return result.exit_code
