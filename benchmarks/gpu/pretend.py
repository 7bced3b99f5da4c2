"""A pretend GPU, to run and count the CUDA paths on a CPU.

Its tensors are the CPU's, real or fake, with a mark on their storage. To Python they say that they are on cuda:0, and
they refuse to be mixed with the host's. A CPU build of torch cannot differentiate its own fake CUDA tensors.
It shows nothing of CUDA's kernels, streams or speed, and does not look inside a backward pass.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from shardwright.parallel.trees import tensors_in

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}
# For fake tensors. The list is a training step's: its loss is finite, and its gradient is not zero.
_ANSWERS = {"__bool__": True, "equal": True, "tolist": [True, False], "item": 1, "__int__": 1, "__float__": 1.0}
_TAKE_ANY_DEVICE = {"_has_compatible_shallow_copy_type", "view_as", "expand_as", "__set__", "backward"}


def on_gpu(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return "on_gpu" in vars(tensor.untyped_storage())


def _marked(result: Any) -> Any:
    for tensor in tensors_in(result):
        if not tensor.is_meta:
            tensor.untyped_storage().on_gpu = True
    return result


def _is_gpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _has_advanced_index(index: Any) -> bool:
    return any(isinstance(each, Tensor | list) for each in (index if isinstance(index, tuple) else (index,)))


class PretendGpu(TorchFunctionMode):
    """What `pretend_gpu` gives.

    Attributes:
        waits: How often the host waited for the device, by the file and line that made it.
        attention: The shapes of queries and keys that SDPA met, and `planned` those that cuDNN was free to take.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waits = Counter[str]()
        self.attention: set[Any] = set()
        self.planned: set[Any] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        tensors = tensors_in((args, kwargs))
        held = [tensor for tensor in tensors if on_gpu(tensor)]
        if (device := kwargs.get("device")) is not None:
            if _is_gpu(device) and name in ("tensor", "as_tensor") and not held:
                self._wait()
            result = function(*args, **kwargs | {"device": HOST if _is_gpu(device) else device})
            if name == "as_tensor" and result is args[0] and bool(held) != _is_gpu(device):
                result = result.clone()
            return _marked(result) if _is_gpu(device) else result
        if held:
            self._check(name, args, [tensor for tensor in tensors if not on_gpu(tensor)])
        if name in _ANSWERS and isinstance(args[0], FakeTensor):
            return _ANSWERS[name]
        result = function(*args, **kwargs)
        return _marked(result) if held and name != "copy_" else result

    def _attribute(self, getter: Any, tensor: Tensor, *rest: Any) -> Any:
        if not on_gpu(tensor):
            return getter(tensor, *rest)
        said = {"device": GPU, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        return said[name] if name in said else _marked(getter(tensor, *rest))

    def _move(self, name: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(
            *args, **{k: v for k, v in kwargs.items() if k != "copy"}
        )
        if name != "to" or (args and isinstance(args[0], Tensor)):
            device = GPU if name == "cuda" or (name == "to" and on_gpu(args[0])) else HOST
        was = on_gpu(tensor)
        will_be = was if device is None else _is_gpu(device)
        if was != will_be and not non_blocking:
            self._wait()
        target = tensor.device if device is None or will_be else device
        moved = tensor.to(target, dtype or tensor.dtype, copy=was != will_be or kwargs.get("copy", False))
        return _marked(moved) if will_be else moved

    def _check(self, name: str, args: Any, on_host: list[Tensor]) -> None:
        indexing = name in ("__getitem__", "__setitem__")
        allowed = tensors_in(args[1]) if indexing and on_gpu(args[0]) else []
        # A slice is assigned by a copy, which may cross devices. Tensors as indices need the values beside the target.
        copies = name == "copy_" or (name == "__setitem__" and not _has_advanced_index(args[1]))
        strangers = [t for t in on_host if t.ndim and not t.is_meta and not any(t is each for each in allowed)]
        if name == "numpy" or (strangers and not copies and name not in _TAKE_ANY_DEVICE):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        masked = name == "__getitem__" and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if name in READS or masked or any(t.ndim for t in on_host if name == "copy_" or indexing):
            self._wait()
        if name == "scaled_dot_product_attention":
            self.attention.add(shapes := (args[0].shape, args[1].shape))
            self.planned |= {shapes} if torch.backends.cuda.cudnn_sdp_enabled() else set()

    def _wait(self) -> None:
        frame = sys._getframe(1)
        while frame.f_back and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
            frame = frame.f_back
        self.waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1

    def own_waits(self) -> Counter[str]:
        """Those that are not inside transformers' own forward pass."""
        return Counter({place: count for place, count in self.waits.items() if "/transformers/" not in place})


@contextlib.contextmanager
def pretend_gpu(bf16: bool = True) -> Iterator[PretendGpu]:
    """Inside, torch has one GPU, for the calling thread."""
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "_lazy_init": lambda: None,
        "device": lambda device: contextlib.nullcontext(),
        "is_bf16_supported": lambda including_emulation=True: bf16 or including_emulation,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=80 * 2**30),
        "default_generators": (torch.Generator(),),
    }
    fake_device = FakeTensor.device.fget  # A property of Python's, which no mode sees.
    device = property(lambda t: GPU if torch._C._len_torch_function_stack() and on_gpu(t) else fake_device(t))
    fakes = {"device": device, "tolist": Tensor.tolist}  # Its own would read the elements one by one.
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.multiple(FakeTensor, **fakes), PretendGpu() as mode:
        yield mode
