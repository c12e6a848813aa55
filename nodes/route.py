"""The editor's one route. It keeps no state: the page sends all that is needed each time."""

import asyncio
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ValidationError

from ..binding.errors import BindingError
from ..binding.extract import extract
from ..binding.spec import Spec, apply_edits, check_length
from ..binding.spec.actions import Verb, act
from ..binding.spec.view import to_view

PATH = "/semantic_binding/edit"
_MAX_BYTES = 4_000_000


class _Request(BaseModel):
    prompt: str
    bindings: str | None = None  # the incoming spec's text form; None to run `builtin`
    edits: str = ""
    verb: Verb | None = None
    places: list[tuple[int, int]] = []


def _answer(request: _Request) -> dict[str, Any]:
    check_length(request.prompt)
    if request.bindings is None:
        base = extract(request.prompt)
    else:
        base = apply_edits(Spec(request.prompt), request.bindings)
    edits = (
        act(base, request.edits, request.verb, request.places) if request.verb else request.edits
    )
    return {"edits": edits, "view": to_view(apply_edits(base, edits))}


async def edit(request: web.Request) -> web.Response:
    body = await request.clone(client_max_size=_MAX_BYTES).read()
    try:
        return web.json_response(
            await asyncio.to_thread(_answer, _Request.model_validate_json(body))
        )
    except (BindingError, ValidationError) as error:
        return web.json_response({"error": str(error)}, status=400)
