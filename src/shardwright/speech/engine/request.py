"""What callers submit to the engine. Once it is submitted, a request is the caller's handle on the work."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar, cast

from typing_extensions import Self

from shardwright.speech.model import Job, SpeechModel, Steps

T = TypeVar("T")

SHORT_SECONDS = 60
"""A recording of up to this length is urgent."""

_FIRST_WINDOWS = 2
_SHORT_WINDOWS = 8  # Pauses and second tries make more windows of a minute than two.


@dataclass(eq=False)
class Client:
    """One caller. Callers share the slots evenly, and one caller's requests are served in their order.

    Attributes:
        seconds: The length of all its audio, if that is known. If not, it counts as short for its first windows.
        live: Its audio is being spoken now.
        windows: Its coroutines that have needed the model so far.
        last_turn: When it came, or last got a slot.
        holds_others: Long work waited for its last step.
    """

    seconds: float | None = None
    live: bool = False
    windows: int = 0
    last_turn: int | None = None
    holds_others: bool = False

    @property
    def urgent(self) -> bool:
        """Whether its work is live or short, and so goes before long work."""
        if self.live:
            return True
        if self.seconds is None:
            return self.windows <= _FIRST_WINDOWS
        return self.seconds <= SHORT_SECONDS and self.windows <= _SHORT_WINDOWS


class Host(Protocol):
    """The scheduler, as a request sees it."""

    model: SpeechModel

    def wake(self) -> None: ...

    def wait(self, ready: Callable[[], bool], client: Client | None) -> None: ...

    def cancel(self, request: Request[Any]) -> None: ...


@dataclass
class _Suspended:
    """A coroutine that waits for the outcomes of `jobs`."""

    steps: Steps[None]
    jobs: Sequence[Job]
    outcomes: dict[Job, Any] = field(default_factory=dict)


class Request(Generic[T]):
    """Work that gives a `T`. Callers use `wait`, `result` and `cancel`, and leaving a `with` block cancels it.

    The other methods are the scheduler's. What depends on timing happens in `poll`, on rank 0 alone. Everything else
    follows from the events that it gives, on every rank.

    Args:
        client: Whose it is. None is a caller of its own.
        on_change: Called, within a step, when it has got further or is done.

    Attributes:
        waiting: Its jobs that are ready for a slot, in order.
        done: It has finished, failed or been cancelled.
        error: Why it failed.
        submitted: When, by `time.monotonic`.
    """

    def __init__(self, client: Client | None = None, on_change: Callable[[], None] = lambda: None) -> None:
        self.client = client or Client()
        self.waiting: deque[Job] = deque()
        self.done = False
        self.error: Exception | None = None
        self.submitted = 0.0
        self._value: T | None = None
        self._on_change = on_change
        self._suspended: dict[Job, _Suspended] = {}

    def wait(self, ready: Callable[[], bool] = lambda: False) -> None:
        """Return once it is done, or `ready()`. Meanwhile this thread may take the engine's steps.

        A caller's work is paused while no thread waits for any of it, nor lends itself to all callers.
        """
        self._host.wait(lambda: self.done or ready(), self.client)

    def result(self) -> T:
        """Wait for the end, and give what came of it or raise its error."""
        if not self.done:
            with self:
                self.wait()
        if self.error is not None:
            raise self.error
        return cast(T, self._value)

    def cancel(self) -> None:
        """Stop reading its audio now. Its slots are free at the next step."""
        self._host.cancel(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def begin(self, host: Host) -> None:
        """Start what needs no slot, in the thread that submits it."""
        self._host = host

    def poll(self, wanted: int) -> Sequence[Any]:
        """The events of its audio, up to about `wanted` new windows. It must not wait."""
        return ()

    def receive(self, event: Any) -> None:
        """Act on one event that `poll` gave."""

    def run(self, steps: Steps[None]) -> None:
        """Start a coroutine. Its first jobs queue behind the request's others."""
        if jobs := self._resume(steps, None):
            self.client.windows += 1
            self.waiting += jobs

    def deliver(self, job: Job, outcome: Any) -> None:
        """Take a job's outcome. The jobs that follow from it go before those of coroutines that have not begun."""
        suspended = self._suspended.pop(job)
        suspended.outcomes[job] = outcome
        if len(suspended.outcomes) == len(suspended.jobs):
            jobs = self._resume(suspended.steps, [suspended.outcomes[each] for each in suspended.jobs])
            self.waiting.extendleft(reversed(jobs))

    def _resume(self, steps: Steps[None], outcomes: Any) -> Sequence[Job]:
        try:
            jobs = steps.send(outcomes)
        except StopIteration:
            return ()
        self._suspended |= dict.fromkeys(jobs, _Suspended(steps, jobs))
        return jobs

    def stop_reading(self) -> None:
        """Make no more events. Any thread may call it, more than once."""

    def finish(self, value: T | None = None, error: Exception | None = None) -> None:
        """Be done, and let go of the audio."""
        self.stop_reading()
        self.waiting.clear()
        self._suspended.clear()
        self._value = value
        self.error = error
        self.done = True
        self._on_change()


class Task(Request[list[T]]):
    """One or more coroutines on audio that is at hand. They run side by side, and it gives what each returned."""

    def __init__(self, *coroutines: Steps[T], client: Client | None = None) -> None:
        super().__init__(client)
        self._coroutines = coroutines
        self._values: dict[int, T] = {}

    def begin(self, host: Host) -> None:
        super().begin(host)
        for number, steps in enumerate(self._coroutines):
            self.run(self._keep(number, steps))

    def _keep(self, number: int, steps: Steps[T]) -> Steps[None]:
        self._values[number] = yield from steps
        if len(self._values) == len(self._coroutines):
            self.finish([self._values[each] for each in sorted(self._values)])


class InStep(Request[T]):
    """A function that runs within the next step, in the thread that takes it."""

    def __init__(self, function: Callable[[], T], on_change: Callable[[], None] = lambda: None) -> None:
        super().__init__(on_change=on_change)
        self._function = function

    def poll(self, wanted: int) -> Sequence[None]:
        return [None]

    def receive(self, event: None) -> None:
        self.finish(self._function())
