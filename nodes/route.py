"""The editor's one route. It keeps no state: the page sends all that is needed each time."""

import asyncio
from dataclasses import replace
from functools import lru_cache
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ValidationError

from ..binding.errors import BindingError
from ..binding.extract import extract
from ..binding.spec import Spec, apply_edits, check_length
from ..binding.spec.actions import Verb, act
from ..binding.spec.edits import outcome
from ..binding.spec.locating import Locator
from ..binding.spec.model import Box, Place
from ..binding.spec.view import to_view
from .places import starting_boxes
from .region_map import COLOURS

PATH = "/semantic_binding/edit"
_MAX_BYTES = 4_000_000
_read = lru_cache(maxsize=8)(extract)  # a click does not change the prompt


class _Request(BaseModel):
    prompt: str
    bindings: str | None = None  # the incoming spec's text form; None to run `builtin`
    notes: tuple[str, ...] = ()  # of the incoming spec
    edits: str = ""
    verb: Verb | None = None
    places: list[tuple[int, int]] = []
    value: Place | Box | None = None


def _answer(request: _Request) -> dict[str, Any]:
    check_length(request.prompt)
    if request.bindings is None:
        base = _read(request.prompt)
    else:
        base = replace(apply_edits(Spec(request.prompt), request.bindings), notes=request.notes)
    edits = request.edits
    if request.verb:
        edits = act(base, edits, request.verb, request.places, request.value)
    spec, _, skipped = outcome(Locator(base), edits)
    view = to_view(spec) | {
        "boxes": starting_boxes(spec),
        "colours": COLOURS,
        "can_forget": any(statement.written_for for statement in skipped),
    }
    return {"edits": edits, "view": view}


async def edit(request: web.Request) -> web.Response:
    body = await request.clone(client_max_size=_MAX_BYTES).read()
    try:
        return web.json_response(
            await asyncio.to_thread(_answer, _Request.model_validate_json(body))
        )
    except (BindingError, ValidationError) as error:
        return web.json_response({"error": str(error)}, status=400)
