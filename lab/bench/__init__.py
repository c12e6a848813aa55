"""The benchmarks: `python dev.py bench NAME`."""

import importlib
import sys

_NAMES = ("quality", "speed", "compbench", "characters", "loras")


def main(argv: list[str]) -> None:
    if not argv or argv[0] not in _NAMES:
        sys.exit(f"usage: dev.py bench {{{','.join(_NAMES)}}} [--help]")
    importlib.import_module(f"{__name__}.{argv[0]}").main(argv[1:])
