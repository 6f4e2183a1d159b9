"""Measure the cases that have been slowest, or have needed the most memory."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx

from corpus import network

from . import measure
from .measure import row, save

HEADER = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>\n'
IMAGE = """g (float[6480,3840] image) => (float[3840] y) {
    a = Abs (image) b = Sqrt (a) c = Transpose <perm = [1, 0]> (b) d = MatMul (c, v) y = Neg (d) }"""
RANGE = """g (int64 since, int64 until) => (float[?] y) <int64 one = {1}> {
    r = Range (since, until, one) y = Cast <to = 1> (r) }"""
# Release 1.22 gets the window wrong. The many sizes hang together in ways that must be searched for.
WINDOW = """part (float[1,1,96] q, float[1,1,32] k, float[1,1,32] v, float[1,2,13,16] keys, float[1,2,13,16] values)
    => (float[1,1,96] y) <int32[1] last = {13}, int32 total = {14}> {
    y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 6, kv_num_heads = 2, local_window_size = 4>
        (q, k, v, keys, values, last, total) }"""
TIME_LIMIT = 20


def on_cpu(folder: Path) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(HEADER + IMAGE)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(6480, np.float32), "v"))
    save(folder, model, {"image": random.standard_normal((6480, 3840), np.float32)})
    _against_floor("a 4K image through five nodes", folder, "cpu,opt=all", "at most 6, and 1.5 GB")

    save(folder, *network.hide([onnx.parser.parse_model(HEADER + WINDOW)], blocks=120, width=384, rows=64))
    old = "cpu,opt=all,ort=1.22.1"
    measure.run(folder, ["--inputs", "inputs.npz", "--target", old])  # this installs the release
    _against_floor("GroupQueryAttention, with its many sizes", folder, old, "at most 6")

    save(folder, onnx.parser.parse_model(HEADER + RANGE), {"since": np.array(10**9), "until": np.array(10**9 + 6)})
    program = f"\"{sys.executable}\" -c \"import sys; sys.exit(b'Range' in open(sys.argv[1], 'rb').read())\" {{model}}"
    ran = measure.run(folder, ["--inputs", "inputs.npz", "--check", program], watch_memory=True)
    row("shrinking a Range of six large numbers", f"{ran.private_bytes / 1e9:.2f} GB, {ran.found['verdict']}")


def on_cuda(folder: Path) -> None:
    """Measure healthy networks with random weights, which amplify rounding. This needs PyTorch and torchvision."""
    from onnxruntime.transformers import float16

    _export("raft_small", folder, [(1, 3, 128, 128)] * 2)
    onnx.save(
        float16.convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True), folder / "model.onnx"
    )
    _against_floor("RAFT in float16", folder, "cuda", "at most 10")
    ran = measure.run(folder, ["--inputs", "inputs.npz", "--target", "cuda", "--time-limit", str(TIME_LIMIT)])
    row(
        f"  with --time-limit {TIME_LIMIT}", f"{ran.seconds:.0f} s, {ran.found['verdict']}", "two sessions more at most"
    )

    small = {"weights_backbone": None, "min_size": 256, "max_size": 256, "box_score_thresh": 0.0}
    _export("maskrcnn_resnet50_fpn", folder, [(1, 3, 256, 256)], box_detections_per_img=20, **small)
    _against_floor("Mask R-CNN on generated inputs", folder, "cuda", "at most 10", inputs=False)


def _against_floor(name: str, folder: Path, target: str, goal: str, inputs: bool = True) -> None:
    floor = measure.floor(folder, "cpu,opt=none", target)
    flags = ["--inputs", "inputs.npz"] if inputs else []
    ran = measure.run(folder, [*flags, "--target", target], watch_memory=True)
    size = f"{ran.seconds / floor:.1f} ({ran.seconds:.1f} s), {ran.private_bytes / 1e9:.1f} GB, {ran.found['verdict']}"
    row(f"{name}: times the floor", size, goal)


def _export(name: str, folder: Path, shapes: list[tuple[int, ...]], **settings: object) -> None:
    """Export a torchvision model with random weights as model.onnx, with random inputs of these shapes."""
    import torch
    import torchvision

    class LastResult(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = torchvision.models.get_model(name, weights=None, **settings)

        def forward(self, *images: torch.Tensor) -> object:
            return self.inner(*images)[-1]

    torch.manual_seed(0)
    module, feed = LastResult().eval(), {f"image{n}": torch.rand(shape) for n, shape in enumerate(shapes)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = str(folder / "model.onnx")
        torch.onnx.export(module, tuple(feed.values()), path, input_names=list(feed), opset_version=17, dynamo=False)
    np.savez(folder / "inputs.npz", **{key: value.numpy() for key, value in feed.items()})
