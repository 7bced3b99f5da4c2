"""A request's form, read within limits on the whole of it."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import AsyncIterator

from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from shardwright.speech.server.fields import FIELDS, no_file
from shardwright.speech.server.limits import Refusal
from shardwright.speech.server.values import PART_BYTES, check_size, refuse_unknown

_MAX_HEADER_BYTES = 1 << 13


@contextlib.asynccontextmanager
async def read_form(request: Request) -> AsyncIterator[FormData]:
    """The form, whose file is closed after the block. A field that is unknown or too large is refused as it comes."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise no_file()
    with contextlib.ExitStack() as files:
        try:
            form = await _Parser(request, files).parse()
        except MultiPartException as error:
            raise Refusal(400, error.message) from None
        except ValueError:  # Older releases of starlette let python-multipart's own error through.
            raise Refusal(400, "Invalid multipart data.") from None
        yield form


class _Parser(MultiPartParser):
    """starlette's own limits are for each value, and its refusals name no field."""

    def __init__(self, request: Request, files: contextlib.ExitStack) -> None:
        super().__init__(request.headers, request.stream(), max_fields=math.inf)
        self._files = files
        self._has_file = False
        self._sizes = Counter[str]()
        self._header_bytes = 0

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._count_header(end - start)
        super().on_header_field(data, start, end)

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._count_header(end - start)
        super().on_header_value(data, start, end)

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        self._header_bytes = 0
        name = self._current_part.field_name
        file = self._current_part.file
        if file is not None:
            self._files.enter_context(file.file)
        refuse_unknown([name], FIELDS)
        if name == "file":
            if file is None or self._has_file:
                raise no_file()
            self._has_file = True
        elif file is not None:
            raise Refusal(400, f"{name} must be text, not a file.", param=name.removesuffix("[]"))
        else:
            self._count_text(PART_BYTES)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None:
            self._count_text(end - start)
        super().on_part_data(data, start, end)

    def _count_header(self, size: int) -> None:
        self._header_bytes += size
        if self._header_bytes > _MAX_HEADER_BYTES:
            raise Refusal(400, f"A field's name and headers are over the limit of {_MAX_HEADER_BYTES} bytes.")

    def _count_text(self, size: int) -> None:
        sent = self._current_part.field_name
        name = sent.removesuffix("[]")
        self._sizes[name] += size
        check_size(sent, self._sizes[name])
