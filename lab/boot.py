"""Runs a lab module, with the pack loaded by file as `semantic_binding`.

The pack's `nodes/` would shadow the host's `nodes.py`, so its root never goes on `sys.path`.
Usage: boot.py MODULE [ARGUMENTS], with COMFYUI_DIR set. `dev.py` calls it.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "semantic_binding"


def load_pack(use_gpu: bool = False) -> None:
    """Make the pack and the host importable. The host stays on the CPU unless told otherwise."""
    sys.path[:] = [p for p in sys.path if Path(p).resolve() not in (ROOT, ROOT / "lab")]
    sys.path.insert(0, os.environ["COMFYUI_DIR"])
    options = importlib.import_module("comfy.cli_args").args
    use_gpu |= "TEST_ON_GPU" in os.environ
    if use_gpu and importlib.util.find_spec("comfy_aimdo"):
        importlib.import_module("comfy_aimdo.control").init()  # dynamic VRAM loads before torch
    options.cpu = not (use_gpu and importlib.import_module("torch").cuda.is_available())
    options.use_pytorch_cross_attention = True
    spec = importlib.util.spec_from_file_location(NAME, ROOT / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])


if __name__ == "__main__":
    load_pack(use_gpu=sys.argv[1:3] == ["bench", "speed"])
    importlib.import_module(f"{NAME}.lab.{sys.argv[1]}").main(sys.argv[2:])
