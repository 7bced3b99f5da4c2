"""Waiting for a client that may stall or leave."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from shardwright.speech.server.limits import Limits

T = TypeVar("T")


async def unless_idle(transfer: Awaitable[T], limits: Limits) -> T:
    """One read from a client or write to it. One that stalled would hold its place for good."""
    try:
        return await asyncio.wait_for(transfer, limits.idle_seconds)
    except asyncio.TimeoutError:
        raise limits.idle() from None


async def first_of(*work: Awaitable[object]) -> None:
    """Run until one ends, and raise its error if it has one. The others are cancelled, and have ended too."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
