"""Putting back whatever a pass beside the sampler's has changed in other nodes' patches.

Patches keep caches, counters and half-done work in their attributes and closures, and they draw
random numbers. They expect only the sampler's calls, and expect each of them to finish.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import comfy.ops
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

# Objects of these packages are not a patch's own, and other threads may be changing them.
_SHARED = {*sys.stdlib_module_names, "torch", "transformers", "tqdm", "server", "execution"}
_OURS = __name__.rpartition(".host.")[0]
_SKIPPED = (str, int, float, type(None), type, ModelPatcher, comfy.ops.CastWeightBiasOp)
_DEPTH = 10
_SMALL = 64  # values in a tensor that may be a running sum. A larger one is put back by name only


class Snapshot:
    """The state that can be reached from some patches, and the random state. `with` restores it."""

    def __init__(self, roots: Iterable[object], device: torch.device) -> None:
        self._undo: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
            self._undo.append(partial(module.set_rng_state, module.get_rng_state(device), device))  # type: ignore[union-attr]
        seen: dict[int, object] = {}
        found = list(roots)
        for _ in range(_DEPTH):
            new = {
                id(value): value
                for value in found
                if id(value) not in seen and not isinstance(value, _SKIPPED)
            }
            seen |= new
            found = [part for value in new.values() for part in self._keep(value)]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, value: Any) -> Iterable[object]:
        """Note how to put a value back, and give its parts."""
        if isinstance(value, dict):
            self._undo.append(partial(_put_back_entries, value, dict(value)))
            return list(value.values())
        if isinstance(value, (list, deque, set)):
            self._undo.append(partial(_put_back, value, list(value)))
            return list(value)
        if isinstance(value, CellType):
            with suppress(ValueError):  # not yet set
                self._undo.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif type(value) is Tensor and value.numel() <= _SMALL:
            if value.is_inference() and value.is_contiguous():  # one that sampling has made
                self._undo.append(partial(_overwrite, value, value.detach().clone()))
        elif isinstance(value, nn.Module) and not hasattr(value, "model_loaded_weight_memory"):
            own = vars(value)  # the host keeps its own state in loaded models, and in their layers
            self._undo.append(partial(_put_back_entries, own, dict(own)))
            return [part for key, part in own.items() if key[0] != "_"]
        return _parts(value)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    home = (value if isinstance(value, FunctionType) else type(value)).__module__ or ""
    package = home.partition(".")[0]
    if (package in _SHARED and type(value) is not SimpleNamespace) or home.startswith(_OURS):
        return ()
    if isinstance(value, FunctionType):
        return vars(value), *(value.__closure__ or ())
    is_model = isinstance(value, nn.Module) or (package == "comfy" and not callable(value))
    return () if is_model else (getattr(value, "__dict__", None),)


@torch.inference_mode()
def _overwrite(now: Tensor, before: Tensor) -> None:
    now.copy_(before)


def _put_back_entries(now: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in now.keys() - before.keys():
        del now[key]
    now.update({k: value for k, value in before.items() if k not in now or now[k] is not value})


def _put_back(now: Any, before: list[object]) -> None:
    if [*map(id, now)] != [*map(id, before)]:
        now.clear()
        (now.update if isinstance(now, set) else now.extend)(before)
