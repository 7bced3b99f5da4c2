"""QLoRA on one GPU beside PEFT on bitsandbytes' own layers, on random weights of a real shape.

    python benchmarks/gpu/qlora.py llama-1b

Both sides quantise the same fp32 weights, and have the same adapter, bf16 products and no recomputation.
"""

from __future__ import annotations

import tempfile
from typing import Any

import common
import peft
import torch
import transformers
from common import DEVICE, report
from training import workload

import shardwright as sw


def adapted(name: str, **keywords: object) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=DEVICE, **keywords)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    torch.manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        torch.nn.init.normal_(parameter, std=0.02)
    return model.train()


def gradient(model: Any) -> torch.Tensor:
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def main() -> None:
    arguments = common.parser(__doc__, ["llama-1b", "smoke"]).parse_args()
    make, batch = workload("smoke-llama" if arguments.size == "smoke" else arguments.size)
    in_four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    with tempfile.TemporaryDirectory() as name:
        make().save_pretrained(name)
        stock = adapted(name, quantization_config=in_four_bits)
        model = adapted(name)
        linears = [path for path, _ in model.named_parameters() if path.endswith(".base_layer.weight")]
        wide = sum(torch.bfloat16.itemsize * model.get_parameter(path).numel() for path in linears)
        ours = sw.parallelize(model, options=sw.Options(precision="bf16", frozen_dtype="nf4"))

    def stock_step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = stock(**batch).loss
        loss.backward()

    steps = {"stock": stock_step, "ours": lambda: ours.forward_backward(batch)}
    common.in_turns(steps, 1)
    title = f"{arguments.size} QLoRA"
    error = float((gradient(model) - gradient(stock)).norm() / gradient(stock).norm())
    assert error < 0.05, error
    report(f"{title}, the gradient against PEFT's", f"{error:.2%} apart")
    share = sum(model.get_parameter(path).nbytes for path in linears) / wide
    report(f"{title}, the frozen linears' bytes against bf16", f"{share:.1%}", "30%", share <= 0.3)
    times = common.in_turns(steps, arguments.rounds)
    ratio = times["stock"] / times["ours"]
    report(f"{title}, a step against PEFT's", f"{ratio:.2f}x", "1x", ratio >= 1)


if __name__ == "__main__":
    main()
