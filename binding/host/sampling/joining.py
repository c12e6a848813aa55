"""How a request reaches a run: in a model, or in a conditioning."""

from dataclasses import dataclass
from typing import Any

from comfy.hooks import EnumHookMode, Hook, HookGroup, TransformerOptionsHook
from comfy.patcher_extension import WrappersMP

from ..attention.reading import KEY
from ..types import Conditioning, Executor, Guider, Patcher
from .method import Request
from .run import Run

_REQUESTS = "semantic_binding_requests"


@dataclass(frozen=True)
class _Join:
    """The host calls one of these per carrier. The first makes the run, for them all."""

    request: Request | None = None  # a conditioning's requests are in its dict

    def __call__(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        if KEY in guider.model_options:
            return executor(*args, **kwargs)
        _take_hook_off(guider)
        requests = [w.request for w in executor.wrappers if isinstance(w, _Join) and w.request]
        requests += [r for conds in guider.conds.values() for c in conds for r in carried(c)]
        if not requests:
            return executor(*args, **kwargs)
        run = Run(guider, requests)
        try:
            return executor(*args, **kwargs)
        finally:
            run.release()


_HOOK = TransformerOptionsHook({"wrappers": {WrappersMP.OUTER_SAMPLE: {KEY: [_Join()]}}})
_HOOK.hook_id = KEY  # which the host's clones and other packs' deep copies keep


def model_with(model: Patcher, request: Request) -> Patcher:
    patched = model.clone()
    patched.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _Join(request))
    return patched


def conditioning_with(conditioning: Conditioning, request: Request) -> Conditioning:
    def added(extra: dict[str, Any]) -> dict[str, Any]:
        hooks = _group(*_others(extra.get("hooks")), _HOOK)
        return {"hooks": hooks, _REQUESTS: (*carried(extra), request)}

    return [[tensor, _Carrier(extra | added(extra))] for tensor, extra in conditioning]


def carried(extra: dict[str, Any]) -> tuple[Request, ...]:
    return extra.get(_REQUESTS, ())


def without_requests(model: Patcher, conditioning: Conditioning) -> tuple[Patcher, Conditioning]:
    clone = model.clone()
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    return clone, [[tensor, extra | {_REQUESTS: ()}] for tensor, extra in conditioning]


class _Carrier(dict[str, Any]):
    """A conditioning's dict that owns up to the pack's hook only once a guider has taken it.

    Hooks may change weights. So when newer hosts see any in a conditioning, they load the model a
    second time, with dynamic VRAM off. This hook changes none. A guider gives each dict a uuid.
    A node that makes a plain dict of this one loses nothing but that saving.
    """

    def __contains__(self, key: object) -> bool:
        if key == "hooks" and "uuid" not in self and not _others(self.get("hooks")):
            return False
        return super().__contains__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "hooks" and "uuid" not in self:  # set by a node that saw none
            value = _group(*_others(value), _HOOK)
        super().__setitem__(key, value)

    def __or__(self, other: Any) -> Any:
        return _Carrier(super().__or__(other))

    def copy(self) -> "_Carrier":
        return _Carrier(self)


def _others(group: HookGroup | None) -> tuple[Hook, ...]:
    return tuple(hook for hook in (group.hooks if group else ()) if hook.hook_id != KEY)


def _group(*hooks: Hook) -> HookGroup:
    group = HookGroup()
    for hook in hooks:
        group.add(hook)
    return group


def _take_hook_off(guider: Guider) -> None:
    """Conds are batched only if they share their hooks, so leave them as they were without ours."""
    conds = [cond for conds in guider.conds.values() for cond in conds]
    known = {tuple(cond["hooks"].hooks): cond["hooks"] for cond in conds if cond.get("hooks")}
    for cond in conds:
        group = cond.get("hooks")
        if group and len(rest := _others(group)) < len(group):
            del cond["hooks"]
            if rest:
                cond["hooks"] = known.setdefault(rest, _group(*rest))
    if len({cond.get("hooks") for cond in conds}) <= 1:  # as the host decides, and later undoes
        guider.model_patcher.hook_mode = EnumHookMode.MinVram
