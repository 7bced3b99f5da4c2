"""The losses that many task heads have in common."""

from shardwright.parallel.policy import Term

TOKENS = [Term("tokens")]
NEXT_TOKENS = [Term("tokens", shift=True)]
CLASSES = [Term("classes")]
SEQUENCE = [Term("problem_type")]
SPAN = [
    Term("position", logits="start_logits", labels="start_positions", weight=0.5),
    Term("position", logits="end_logits", labels="end_positions", weight=0.5),
]
