"""Which policy serves which model type."""

from __future__ import annotations

import dataclasses
from typing import Any

from shardwright.errors import PolicyError
from shardwright.parallel.families.bert import BERT
from shardwright.parallel.families.gpt2 import GPT2
from shardwright.parallel.families.llama import LLAMA
from shardwright.parallel.families.t5 import T5
from shardwright.parallel.families.whisper import WHISPER
from shardwright.parallel.policy import Policy

_SHIPPED = (WHISPER, BERT, GPT2, LLAMA, T5)
_policies = {policy.model_type: policy for policy in _SHIPPED}


def register_policy(policy: Policy) -> None:
    """Use `policy` for every model of its `model_type` in this process, in place of any that was there."""
    flat = flatten(policy)
    _policies[flat.model_type] = flat


def registered(model_type: str) -> Policy | None:
    return _policies.get(model_type)


def is_shipped(policy: Policy) -> bool:
    """Whether `policy` is one of ours, which the test suite compares for every class."""
    return any(policy is shipped for shipped in _SHIPPED)


def flatten(policy: Policy) -> Policy:
    """`policy` with all that it extends written out."""
    if not isinstance(policy, Policy):
        raise PolicyError(f"A policy must be a shardwright.Policy, not {policy!r}.")
    if policy.extends is None:
        return policy
    base = registered(policy.extends) if isinstance(policy.extends, str) else flatten(policy.extends)
    if base is None:
        known = ", ".join(sorted(_policies))
        raise PolicyError(f"The policy extends {policy.extends!r}, which is not registered. These are: {known}.")
    roles: dict[str, Any] = {}
    for name in ("attention", "mlp", "experts", "stacks", "norms", "losses"):
        key = "owner" if name in ("norms", "losses") else "path"
        roles[name] = {getattr(role, key): role for role in (*getattr(base, name), *getattr(policy, name))}.values()
    return dataclasses.replace(
        policy,
        extends=None,
        vocabulary=policy.vocabulary or base.vocabulary,
        replicated=(*base.replicated, *policy.replicated),
        rules=(*base.rules, *policy.rules),
        **roles,
    )
