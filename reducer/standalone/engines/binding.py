"""ONNX Runtime's I/O binding, with inputs and outputs on the device, in buffers that stay from run to run."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .session import Feed

OUTPUT_DOES_NOT_FIT = re.compile(r"shape verification failed|re-use buffer|Got invalid dimensions for|pre-allocated")


class Binding:
    def __init__(self, ort: Any, session: Any, device: str, device_id: int) -> None:
        self.ort, self.session, self.place = ort, session, (device, device_id)
        self.binding = session.io_binding()
        self.inputs: dict[str, Any] = {}
        self.has_outputs = False

    def run(self, feed: Feed) -> list[np.ndarray]:
        for name, array in feed.items():
            self.bind_input(name, array)
        if self.has_outputs:
            try:
                return self.call()
            except Exception as error:  # an output's shape may depend on values, and then its buffer cannot stay
                if not OUTPUT_DOES_NOT_FIT.search(str(error)):
                    raise
        self.binding.clear_binding_outputs()
        for output in self.session.get_outputs():
            self.binding.bind_output(output.name, *self.place)  # the first run allocates it, and later ones fill it
        self.has_outputs = True
        return self.call()

    def bind_input(self, name: str, array: np.ndarray) -> None:
        if name in self.inputs and tuple(self.inputs[name].shape()) == array.shape:
            self.inputs[name].update_inplace(array)
        else:
            self.inputs[name] = self.ort.OrtValue.ortvalue_from_numpy(array.copy(), *self.place)
            self.has_outputs = False
        # Each time, since binding copies an input that the model reads on another device.
        self.binding.bind_ortvalue_input(name, self.inputs[name])

    def call(self) -> list[np.ndarray]:
        self.binding.synchronize_inputs()
        self.session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()
        return [np.array(array) for array in self.binding.copy_outputs_to_cpu()]
