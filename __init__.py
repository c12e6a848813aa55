"""Semantic Binding for ComfyUI: the pack's entry point."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .nodes import SemanticBinding

WEB_DIRECTORY = "js"


async def comfy_entrypoint() -> "SemanticBinding":
    # Imported here so that the spec and the extractor load without ComfyUI.
    from .nodes import SemanticBinding

    return SemanticBinding()
