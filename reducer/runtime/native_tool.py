"""The command that runs a repro on a provider's own tool, without ONNX Runtime."""

from ..model import tensors
from ..model.case import Case
from .caches import TENSORRT
from .sides import Side

UNPACK = "[a.tofile(n + '.bin') for n, a in numpy.load('repro.npz').items() if '/' not in n]"


def native_command(side: Side, case: Case) -> str | None:
    if side.provider != TENSORRT:
        return None
    feed = case.feeds[0]
    words = ["trtexec", "--onnx=repro.onnx", "--loadInputs=" + ",".join(f"{name}:{name}.bin" for name in feed)]
    declared = {value.name: tensors.declared_dims(value) or [] for value in case.model.graph.input}
    if open_inputs := [name for name in feed if not all(isinstance(dim, int) for dim in declared[name])]:
        words.append("--shapes=" + ",".join(f"{name}:{'x'.join(map(str, feed[name].shape))}" for name in open_inputs))
    words += [f"--{kind}" for kind in ("fp16", "bf16") if side.is_on(f"trt_{kind}_enable")]
    return f'python -c "import numpy; {UNPACK}"\n{" ".join(words)} --dumpOutput'
