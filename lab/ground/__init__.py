"""The proving ground: a separate node pack that only the demo and the tests mount."""

from typing import Any


async def comfy_entrypoint() -> Any:
    # Imported here so that the scenes and the judge load without ComfyUI.
    from .loader import ProvingGround

    return ProvingGround()
