"""Build SmolLM2-135M-Instruct (Hugging Face, Apache 2.0) in ONNX, with a key-value cache and a subgraph spliced in."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from corpus.network import Builder

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH, HEADS, SHARED_HEADS, HEAD_WIDTH, ROPE_BASE = 30, 576, 9, 3, 64, 100_000
PROMPT, ANSWER = ["The", "Ġcapital", "Ġof", "ĠFrance", "Ġis"], "ĠParis"


def read_weights() -> dict[str, np.ndarray]:
    """Download the model's weights, and return them in float32 by their short names."""
    data = Path(hf_hub_download(REPOSITORY, "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = {name: entry for name, entry in json.loads(data[8:start]).items() if "shape" in entry}
    values = np.frombuffer(data, ml_dtypes.bfloat16, offset=start)
    weights = {}
    for name, entry in entries.items():
        first_byte, end_byte = entry["data_offsets"]
        array = values[first_byte // 2 : end_byte // 2].reshape(entry["shape"])
        weights[name.removeprefix("model.").removesuffix(".weight")] = array.astype(np.float32)
    return weights


class Decoder(Builder):
    """A Decoder builds the nodes of the model's layers."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.stored = weights
        rates = np.tile(ROPE_BASE ** (np.arange(0, HEAD_WIDTH, 2) / -HEAD_WIDTH), 2).astype(np.float32)
        positions = self.op("Reshape", "position_ids", [-1, 1])
        angles = self.op("Mul", self.op("Cast", positions, to=1), rates)
        so_far = self.op("Range", 0, self.op("Add", self.op("ReduceMax", positions, keepdims=0), 1), 1)
        self.future = self.op("Where", self.op("Greater", so_far, positions), np.float32(-1e30), np.float32(0))
        self.cos, self.sin = self.op("Cos", angles), self.op("Sin", angles)

    def norm(self, x: str, name: str) -> str:
        energy = self.op("ReduceMean", self.op("Pow", x, np.float32(2)), axes=[-1])
        return self.op(
            "Mul", self.op("Div", x, self.op("Sqrt", self.op("Add", energy, np.float32(1e-5)))), self.stored[name]
        )

    def linear(self, x: str, name: str) -> str:
        return self.op("MatMul", x, self.stored[name].T)

    def heads(self, x: str, name: str, rotate: bool) -> str:
        x = self.op("Transpose", self.op("Reshape", self.linear(x, name), [0, -1, HEAD_WIDTH]), perm=[1, 0, 2])
        if not rotate:
            return x
        low, high = (self.op("Slice", x, [start], [start + HEAD_WIDTH // 2], [2]) for start in (0, HEAD_WIDTH // 2))
        turned = self.op("Concat", self.op("Neg", high), low, axis=2)
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", turned, self.sin))

    def layer(self, x: str, index: int) -> str:
        name = f"layers.{index}"
        normed, cached = self.norm(x, f"{name}.input_layernorm"), {}
        for kind in "kv":
            new = self.heads(normed, f"{name}.self_attn.{kind}_proj", rotate=kind == "k")
            present = self.op("Concat", f"past_{kind}{index}", new, axis=1, out=f"present_{kind}{index}")
            cached[kind] = self.op("Gather", present, np.arange(HEADS) // SHARED_HEADS)
        scores = self.op(
            "MatMul",
            self.heads(normed, f"{name}.self_attn.q_proj", True),
            self.op("Transpose", cached["k"], perm=[0, 2, 1]),
        )
        scores = self.op("Add", self.op("Mul", scores, np.float32(HEAD_WIDTH**-0.5)), self.future)
        mixed = self.op("MatMul", self.op("Softmax", scores), cached["v"])
        merged = self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), [0, WIDTH])
        x = self.op("Add", x, self.linear(merged, f"{name}.self_attn.o_proj"))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        gate = self.linear(normed, f"{name}.mlp.gate_proj")
        hidden = self.op(
            "Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), self.linear(normed, f"{name}.mlp.up_proj")
        )
        return self.op("Add", x, self.linear(hidden, f"{name}.mlp.down_proj"))


def build(weights: dict[str, np.ndarray], part: onnx.ModelProto | None) -> onnx.ModelProto:
    """Return the model, with `part` spliced into its middle. It takes one text at a time, so it needs no mask."""
    decoder = Decoder(weights)
    x = decoder.op("Gather", weights["embed_tokens"], decoder.op("Reshape", "input_ids", [-1]))
    for index in range(LAYERS):
        x = decoder.layer(decoder.splice(x, WIDTH, part, gain=30) if part and index == LAYERS // 2 else x, index)
    decoder.op("Unsqueeze", decoder.op("MatMul", decoder.norm(x, "norm"), weights["embed_tokens"].T), [0], out="logits")

    def caches(tense: str) -> list[onnx.ValueInfoProto]:
        names = [f"{tense}_{kind}{index}" for index in range(LAYERS) for kind in "kv"]
        return [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [SHARED_HEADS, tense, HEAD_WIDTH]) for name in names
        ]

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, "new"]) for name in ("input_ids", "position_ids")
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, "new", None])
    graph = helper.make_graph(
        decoder.nodes, "smollm", inputs + caches("past"), [logits, *caches("present")], decoder.weights
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def prompt_tokens() -> list[int]:
    vocabulary = read_vocabulary()
    return [vocabulary[token] for token in PROMPT]


def read_vocabulary() -> dict[str, int]:
    return json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())["model"]["vocab"]


def with_part(part: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the model with `part` in it, and the real feed for a prompt's last token.

    The model without `part` must complete that prompt correctly.
    """
    weights, vocabulary = read_weights(), read_vocabulary()
    session = onnxruntime.InferenceSession(build(weights, None).SerializeToString(), providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    cache = [np.zeros((SHARED_HEADS, 0, HEAD_WIDTH), np.float32)] * (2 * LAYERS)
    for position, token in enumerate(PROMPT):
        feed = dict(zip(names, [np.array([[vocabulary[token]]]), np.array([[position]]), *cache]))
        logits, *cache = session.run(None, feed)
    if logits.argmax() != vocabulary[ANSWER]:
        raise RuntimeError("the graph does not compute what the real model does")
    return build(weights, part), feed
