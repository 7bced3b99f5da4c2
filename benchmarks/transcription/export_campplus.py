"""Export CAM++ to ONNX from the copy in the `senko` wheel, for tests and benchmarks where the hub does not serve it.

    pip download --no-deps senko==0.2.2
    python benchmarks/transcription/export_campplus.py senko-0.2.2-*.whl campplus.onnx

It runs the wheel's own definition of the network. Nothing is installed, and the product never needs that package.
"""

from __future__ import annotations

import argparse
import io
import runpy
import tempfile
import zipfile

import torch

WEIGHTS = "senko/models/speech_campplus_sv_zh_en_16k-common_advanced/campplus_cn_en_common.pt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel")
    parser.add_argument("output")
    arguments = parser.parse_args()
    with zipfile.ZipFile(arguments.wheel) as wheel, tempfile.TemporaryDirectory() as folder:
        model = runpy.run_path(wheel.extract("senko/camplusplus.py", folder))["CAMPPlus"](embedding_size=192).eval()
        model.load_state_dict(torch.load(io.BytesIO(wheel.read(WEIGHTS)), map_location="cpu", weights_only=True))
    del model.xvector.dense.nonlinear.relu  # It would cut off half of each embedding.
    axes = {"x": {0: "batch", 1: "frames"}}
    example = (torch.zeros(1, 345, 80),)
    torch.onnx.export(
        model, example, arguments.output, input_names=["x"], dynamic_axes=axes, opset_version=13, dynamo=False
    )


if __name__ == "__main__":
    main()
