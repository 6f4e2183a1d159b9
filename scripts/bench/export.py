"""Measure the diagnosis of a transformer of 12 layers, one of whose modules the exporter gets wrong."""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers

from . import measure
from .measure import row

WRONG = "inner.encoder.layer.7.intermediate.intermediate_act_fn"
RUN_ONCE = """
import numpy, runpy, torch
with torch.no_grad():
    runpy.run_path("net.py")["build"]()(**{name: torch.from_numpy(a) for name, a in numpy.load("inputs.npz").items()})
"""


class Smooth(torch.nn.Module):
    """This is the module that the exporter gets wrong."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.avg_pool2d(x[None], (1, 3), 1, (0, 1), divisor_override=1)[0]


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = transformers.BertModel(transformers.BertConfig(use_cache=False))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.inner(input_ids=ids, attention_mask=mask)[0]


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    module = Encoder()
    layer = module.inner.encoder.layer[7].intermediate
    layer.intermediate_act_fn = Smooth()
    return module.eval()


def measure_all(folder: Path) -> None:
    warnings.simplefilter("ignore")
    scripts = str(Path(__file__).parents[1])
    (folder / "net.py").write_text(f"import sys\nsys.path.insert(0, {scripts!r})\nfrom bench.export import build\n")
    feed = {"ids": np.random.default_rng(0).integers(0, 30_000, (1, 128)), "mask": np.ones((1, 128), np.int64)}
    np.savez(folder / "inputs.npz", **feed)
    example = tuple(map(torch.from_numpy, feed.values()))
    for exporter, dynamo in (("tracing", False), ("dynamo", True)):
        torch.onnx.export(build(), example, folder / "model.onnx", input_names=list(feed), dynamo=dynamo, verbose=False)
        in_runtime = [*measure.RUN_SIDE, "once", "model.onnx", "inputs.npz", "cpu,opt=all"]
        floor = measure.seconds_of([sys.executable, "-c", RUN_ONCE], in_runtime, folder=folder)
        seconds, found, _ = measure.run(
            folder, ["--original", "net.py:build", "--inputs", "inputs.npz", "--target", "cpu"]
        )
        if (found.get("conversion") or {}).get("modules") != [WRONG]:
            sys.exit(f"the module was not named:\n{found['summary']}")
        row(f"BERT-base, {exporter}: times the floor", f"{seconds / floor:.1f} ({seconds:.0f} s)", "at most 5")
