"""Speaker models in ONNX for which each pitch of beep is a person."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.speech.engine.beeps import PITCHES, RATE

SETS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])


def save(path, shape, steps, **constants):
    """Each step is an operator, its attributes, and the constants that it takes after the last step's result."""
    nodes = [
        helper.make_node(name, [f"x{number}", *inputs], [f"x{number + 1}"], **attributes)
        for number, (name, attributes, *inputs) in enumerate(steps)
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, size)]
        for name, size in (("x0", shape), (f"x{len(nodes)}", None))
    ]
    weights = [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "toy", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)


def write_models(folder):
    phases = np.outer(list(PITCHES.values()), np.arange(991)) * 2 * np.pi / RATE
    steps = [
        ("Conv", {"strides": [270]}, "tones"),
        ("Abs", {}),
        ("Transpose", {"perm": [0, 2, 1]}),
        ("MatMul", {}, "pairs"),
        ("Sub", {}, "threshold"),
        ("Sign", {}),
        ("MatMul", {}, "classes"),
        ("LogSoftmax", {}),
    ]
    tones = (np.concatenate([np.sin(phases), np.cos(phases)]) * np.hanning(991))[:, None]
    constants = {"tones": tones, "pairs": np.tile(np.eye(3), (2, 1)), "threshold": 8, "classes": 10 * SETS.T}
    save(folder / "segmentation.onnx", ["batch", 1, "samples"], steps, **constants)
    # A beep's own bin rises farthest above the silence at its edges.
    steps = [("Abs", {}), ("ReduceMax", {"axes": [1], "keepdims": 0}), ("Softmax", {})]
    save(folder / "voices.onnx", ["batch", "frames", 80], steps)
    return folder
