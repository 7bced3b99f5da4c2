"""The RMS norms that can be fused."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from shardwright.parallel.derive.trace import ModuleCall, Trace
from shardwright.parallel.miniature.comparison import is_close
from shardwright.parallel.policy import RmsNorm


@torch.no_grad()
def derive_norms(model: nn.Module, traces: Sequence[Trace]) -> list[RmsNorm]:
    """The classes that compute what the role says, in a new instance and in every call of the traces."""
    roles = {kind: role for kind in dict.fromkeys(map(type, model.modules())) if (role := _as_rms_norm(kind))}
    for path, module in model.named_modules():
        role = roles.get(type(module))
        if role and not all(_is_call_of(role, module, call) for trace in traces for call in trace.calls[path]):
            del roles[type(module)]
    return list(roles.values())


def _is_call_of(role: RmsNorm, norm: nn.Module, call: ModuleCall) -> bool:
    weight = getattr(norm, "weight", None)
    if weight is None:  # It is left as it is.
        return True
    if len(call.given) != 1 or weight.shape != (x := next(iter(call.values.values()))).shape[-1:]:
        return False
    return is_close(torch.rms_norm(x, weight.shape, weight + role.offset, getattr(norm, role.eps)), call.output)


def _as_rms_norm(kind: type) -> RmsNorm | None:
    if not kind.__name__.endswith("RMSNorm"):
        return None
    x = torch.linspace(-2, 3, 16).view(2, 8)
    try:
        norm = kind(8, eps=0.25)
        norm.weight.data = torch.linspace(0.5, 2, 8)
        result = norm(x)
    except (TypeError, AttributeError, RuntimeError):
        return None
    for eps in (name for name in ("variance_epsilon", "eps") if getattr(norm, name, None) == 0.25):
        for offset in (0.0, 1.0):
            if torch.allclose(result, torch.rms_norm(x, [8], norm.weight + offset, 0.25), atol=1e-6):
                return RmsNorm(kind, eps=eps, offset=offset)
    return None
