"""Export Parakeet TDT in int8 for ONNX Runtime and for OpenVINO. peers.sh runs it: export_parakeet.py MODEL FOLDER.

The export has the two graphs that NeMo's has: the encoder, and one step of the predictor and the joint network.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import nncf
import numpy as np
import openvino
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn
from transformers import AutoTokenizer, ParakeetForTDT
from transformers.audio_utils import mel_filter_bank


class Pointwise(nn.Module):
    """A convolution of width one as a product, for which both runtimes have their fast int8 kernels."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.linear = nn.Linear(convolution.in_channels, convolution.out_channels, bias=False)
        self.linear.weight = nn.Parameter(convolution.weight[..., 0])
        self.linear.bias = convolution.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.transpose(1, 2)).transpose(1, 2)


class Encoder(nn.Module):
    def __init__(self, model: ParakeetForTDT) -> None:
        super().__init__()
        self.model = model
        for layer in model.encoder.layers:
            layer.conv.pointwise_conv1 = Pointwise(layer.conv.pointwise_conv1)
            layer.conv.pointwise_conv2 = Pointwise(layer.conv.pointwise_conv2)

    def forward(self, features: Tensor) -> Tensor:
        return self.model.encoder_projector(self.model.encoder(features).last_hidden_state)


class Step(nn.Module):
    def __init__(self, model: ParakeetForTDT) -> None:
        super().__init__()
        self.decoder = model.decoder
        self.joint = model.joint

    def forward(self, frame: Tensor, token: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        text, state = self.decoder.lstm(self.decoder.embedding(token), (hidden, cell))
        return self.joint(self.decoder.decoder_projector(text), frame), *state


@torch.no_grad()
def main(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = ParakeetForTDT.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    bins = model.config.encoder_config.num_mel_bins
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    model.config.save_pretrained(folder)
    np.save(folder / "filters.npy", mel_filter_bank(257, bins, 0, 8000, 16000, "slaney", "slaney").astype(np.float32))
    state = torch.zeros(model.config.num_decoder_layers, 1, model.config.decoder_hidden_size)
    step = {"frame": state[:1], "token": torch.zeros(1, 1, dtype=torch.int64), "hidden": state, "cell": state.clone()}
    graphs = {
        "encoder": (Encoder(model), {"features": torch.randn(1, 300, bins)}, {"features": {1: "frames"}}),
        "step": (Step(model), step, None),
    }
    for part, (module, inputs, axes) in graphs.items():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            plain = f"{work}/{part}.onnx"
            arguments = tuple(inputs.values())
            torch.onnx.export(
                module.eval(), arguments, plain, input_names=list(inputs), dynamic_axes=axes, dynamo=False
            )
            kinds = ["MatMul", "LSTM"]
            quantize_dynamic(plain, folder / f"{part}.onnx", kinds, per_channel=True, weight_type=QuantType.QInt8)
            openvino.save_model(nncf.compress_weights(openvino.convert_model(plain)), folder / f"{part}.xml")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
