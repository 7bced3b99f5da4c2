"""Waiting for a client that may stall or leave."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from shardwright.speech.server.limits import Refusal

T = TypeVar("T")


async def unless_idle(transfer: Awaitable[T], seconds: int) -> T:
    """One read from a client or write to it. One that stalled would hold its place for good."""
    try:
        return await asyncio.wait_for(transfer, seconds)
    except asyncio.TimeoutError:
        raise Refusal(408, f"The client was idle for {seconds} seconds.", code="idle") from None


async def first_of(*work: Awaitable[T]) -> T:
    """Run until one ends, and give its result or raise its error. The others are cancelled, and have ended too."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    results = [task.result() for task in done]
    return results[0]
