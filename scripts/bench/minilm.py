"""Download a trained MiniLM, and quantize it with ONNX Runtime's static quantizer."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCHES = [
    ("the cat sat on the mat and would not move", "good morning"),
    ("prices rose again in the second half of the year", "the train is late"),
    ("she opened the window to let the cold air in", "no"),
]


def write(folder: Path) -> None:
    """Write original.onnx, the quantized model.onnx, and padded batches in samples/."""
    shutil.copy(hf_hub_download(REPOSITORY, "onnx/model.onnx"), folder / "original.onnx")
    vocabulary = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())["model"]["vocab"]
    feeds = [_feed(batch, vocabulary) for batch in BATCHES]
    (folder / "samples").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(folder / "samples" / f"{number}.npz", **feed)
    samples = iter(feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(samples, None)

    quantization.quantize_static(folder / "original.onnx", folder / "model.onnx", Reader())


def _feed(sentences: tuple[str, ...], vocabulary: dict[str, int]) -> dict[str, np.ndarray]:
    rows = [[vocabulary[word] for word in ("[CLS]", *sentence.split(), "[SEP]")] for sentence in sentences]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}
