"""run_opencv.py MODEL INPUTS OUTPUTS: runs a model in OpenCV's DNN module, and writes output N to OUTPUTS/N.npy."""

import sys
from pathlib import Path

import cv2
import numpy as np
import onnx

model, inputs, outputs = sys.argv[1:]
net = cv2.dnn.readNetFromONNX(model)
for name, array in np.load(inputs).items():
    net.setInput(array, name)
names = [output.name for output in onnx.load(model).graph.output]  # OpenCV lists them in an order of its own
for position, array in enumerate(net.forward(names)):
    np.save(Path(outputs, f"{position}.npy"), array)
