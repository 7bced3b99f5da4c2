"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from __future__ import annotations

from dataclasses import dataclass

_PATIENCE = 2000


@dataclass
class LossScale:
    """A scale that halves after an overflow, and doubles after a long run without one."""

    value: float = 2.0**16
    good_steps: int = 0

    def update(self, finite: bool) -> None:
        """Record a step. Every rank records the same."""
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 2.0**-14)
        elif self.good_steps == _PATIENCE:
            self.value *= 2
            self.good_steps = 0
