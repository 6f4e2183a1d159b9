"""Take three trained models from float32 to a quantized one that meets a task's metric on inputs that it never saw.

The models are from Hugging Face, all under Apache 2.0. The texts are pieces of Python's own help.
"""

import logging
import re
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from onnxruntime import quantization

import reducer

from . import measure
from .measure import row

TOKENS = 24


class Task(NamedTuple):
    """A Task names a trained model, the metric that it must meet, and the amount of its inputs."""

    repository: str
    kind: Any
    flags: dict[str, str]
    batches: tuple[int, int]  # how many are given to ortreduce, and how many are held out
    rows: int  # in a batch


TASKS = {
    "encoder": Task(
        "sentence-transformers/all-MiniLM-L6-v2",
        transformers.AutoModel,
        {"metric": "cosine:0.95", "mask": "result=mask"},
        (8, 24),
        4,
    ),
    "classifier": Task(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        {"metric": "top1:0.98"},
        (12, 24),
        12,
    ),
    "decoder": Task(
        "distilbert/distilgpt2",
        transformers.AutoModelForCausalLM,
        {"metric": "top1:0.9", "mask": "result=mask"},
        (8, 24),
        2,
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.inner(input_ids=ids, attention_mask=mask)[0]


def measure_all(folder: Path) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for name, task in TASKS.items():
        (home := folder / name).mkdir()
        _write(task, home)
        flags = [word for flag, value in task.flags.items() for word in (f"--{flag}", value)]
        flags += ["--original", "original.onnx", "--inputs", "given", "--target", "cpu", "--fix", "fixed.onnx"]
        seconds, found, _ = measure.run(home, flags)
        if not found.get("fix"):
            sys.exit(f"the {name} was not cured:\n{found['summary']}")
        row(f"{name}, {task.flags['metric']}", f"{seconds:.0f} s, {found['target_sessions']} sessions")
        for model in ("original", "model", "fixed"):
            row(f"  {model}.onnx on held-out inputs", _held_out(home, home / f"{model}.onnx", task))
        before, after = (found["fix"][key] * 1000 for key in ("seconds_before", "seconds"))
        row("  one run, quantized and fixed", f"{before:.0f} ms and {after:.0f} ms")


def _held_out(home: Path, model: Path, task: Task) -> str:
    """Describe how a model does on the inputs that were held out."""
    sides = {"original": home / "original.onnx", "inputs": home / "held_out", "target": "cpu"}
    result = reducer.compare(model, **sides, **task.flags)
    kind = task.flags["metric"].partition(":")[0]
    figure = result.findings["measures"]["result"][kind]
    return f"{kind} {figure:.3f}, {'missed' if result.exit_code else 'met'}; {model.stat().st_size / 1e6:.0f} MB"


def _write(task: Task, home: Path) -> None:
    """Write the task's inputs, its original.onnx and the quantized model.onnx."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sentences = iter(_sentences())
    for folder, count in zip(("given", "held_out"), task.batches):
        (home / folder).mkdir()
        for number in range(count):
            texts = [next(sentences) for _ in range(task.rows)]
            batch = tokenizer(texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
            feed = {"ids": batch["input_ids"], "mask": batch["attention_mask"]}
            np.savez(home / folder / f"{number}.npz", **{name: value.numpy() for name, value in feed.items()})
    module = FirstOutput(task.kind.from_pretrained(task.repository, attn_implementation="eager"))
    module.inner.config.use_cache = False
    axes = {name: {0: "batch", 1: "length"} for name in feed}
    names = {"input_names": list(feed), "output_names": ["result"], "dynamic_axes": axes}
    torch.onnx.export(
        module.eval(), tuple(feed.values()), home / "original.onnx", dynamo=False, opset_version=17, **names
    )
    # Signed weights saturate on a processor without VNNI, which is the runtime's fault and not the conversion's.
    quantization.quantize_dynamic(
        home / "original.onnx", home / "model.onnx", weight_type=quantization.QuantType.QUInt8
    )


def _sentences() -> list[str]:
    """Return sequences of words that do not overlap, in a random order."""
    words = re.findall(r"[A-Za-z]+[,.]?", " ".join(topics[name] for name in sorted(topics)))
    random = np.random.default_rng(0)
    found = sorted({" ".join(words[start : start + random.integers(10, 20)]) for start in range(0, len(words), 20)})
    return [found[position] for position in random.permutation(len(found))]
