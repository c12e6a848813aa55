"""The StructureDiffusion model patch. The sequences come with each run's conditioning."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.ldm.modules.attention
import torch
from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn import functional as F

from ..errors import BindingError
from ..guidance.structure import Structure
from .conditioning import KEY, Conditioning, live_bindings, own_conds
from .families import Family, family_of
from .layers import attention_blocks
from .phrases import add_phrases

_KEY = "semantic_binding_structure"

Part = tuple[int, Tensor, Structure]  # where it starts, the stretch that it was made for


def apply_structure(
    model: Any, clip: Any, conditioning: Conditioning, mode: str, strength: float
) -> tuple[Any, Conditioning, str]:
    family = family_of(model)
    if family.joint_blocks:
        raise BindingError(
            f"StructureDiffusion needs cross-attention, and {family.name} has joint attention. "
            "Remove this node and use R-Bind KSampler, which works on this model."
        )
    conditioning, lines = add_phrases(clip, conditioning, mode, strength)
    if not lines:
        reason = "strength is 0" if strength == 0 else "the prompt has no noun phrases"
        return model, conditioning, f"Nothing is changed: {reason}."
    return with_structure(model), conditioning, "\n".join(lines)


def with_structure(model: Any) -> Any:
    patched, family = model.clone(), family_of(model)
    # Outermost, so that R-Bind chooses its noise on the patched model in either node order.
    others = patched.wrappers.get(WrappersMP.SAMPLER_SAMPLE, {})
    patched.wrappers[WrappersMP.SAMPLER_SAMPLE] = {_KEY: [partial(_sample, family)], **others}
    return patched


def _sample(
    family: Family, executor: Any, guider: Any, sigmas: Tensor, extra: dict[str, Any], *rest: Any
) -> Any:
    """Patch a private copy of the options, now that every other pack has taken its slots."""
    table = {}
    for cond in (cond for name in guider.conds for cond in own_conds(guider, name)):
        marked = tuple(bindings for bindings in cond.get(KEY, ()) if bindings.structure)
        live = live_bindings(cond["cross_attn"], marked) if marked else []
        if parts := [(b.offset, b.encoded, b.structure) for b in live if b.structure]:
            table[cond["uuid"]] = (cond["cross_attn"].shape[1], parts)
    if not table:
        logging.info("StructureDiffusion: no conditioning of this run comes from its node.")
        return executor(guider, sigmas, extra, *rest)
    extra = extra | {"model_options": create_model_options_clone(extra["model_options"])}
    options = extra["model_options"].setdefault("transformer_options", {})
    patches = options.setdefault("patches", {}).setdefault("attn2_patch", [])
    patches.insert(0, _Values(table))
    if any(len(structure.keys) for _, parts in table.values() for _, _, structure in parts):
        patches.append(_stack_keys)
        slots = options.setdefault("patches_replace", {}).setdefault("attn2", {})
        for place, block in attention_blocks(guider.inner_model.diffusion_model, family).items():
            for depth in range(len(block.transformer_blocks)):
                other = slots.get((*place, depth), slots.get(place, _attend))
                slots[place[0], place[1], depth] = partial(_average, other)
    return executor(guider, sigmas, extra, *rest)


@dataclass(frozen=True)
class _Sequences:
    """For one model call. Rows of the batch without phrases are unchanged and have weight 0."""

    context: Tensor
    values: Tensor  # (B, T, C)
    keys: Tensor  # (k, B, T, C), changes to the context
    weights: Tensor  # (k, B, 1, 1)


class _Values:
    def __init__(self, table: dict[Any, tuple[int, list[Part]]]) -> None:
        self._table = table
        self._last: _Sequences | None = None

    def __call__(self, x: Tensor, context: Tensor, _: Tensor, options: dict[str, Any]) -> Any:
        found = self._last
        if found is None or found.context is not context:  # every layer of a call shares it
            found = self._last = self._sequences(context, options["uuids"])
        options[_KEY] = found
        return x, context, found.values

    def _sequences(self, context: Tensor, uuids: list[Any]) -> _Sequences:
        values, keys, weights = context.clone(), [], []
        rows = len(context) // len(uuids)
        for chunk, uuid in enumerate(uuids):
            length, parts = self._table.get(uuid, (0, []))
            mine = slice(chunk * rows, (chunk + 1) * rows)
            for offset, encoded, structure in parts:
                if context.shape[1] % length:
                    continue
                # For an area, the host gives the negative's tensor the positive's uuid.
                stretch = context[mine, offset : offset + encoded.shape[1]]
                fits = context.new_zeros(len(context), 1, 1)
                fits[mine] = (stretch == encoded[:1].to(context)).flatten(1).all(1)[:, None, None]
                changes = torch.cat([structure.values[None], structure.keys]).to(context)
                changes = F.pad(changes, (0, 0, offset, length - offset - encoded.shape[1]))
                # The host repeats contexts of unequal length to a common multiple.
                changes = changes.repeat(1, context.shape[1] // length, 1)[:, None] * fits
                values += changes[0]
                keys.append(changes[1:])
                weights.append((fits * structure.weight).expand(len(changes) - 1, -1, -1, -1))
        none = context[None][:0]
        return _Sequences(
            context, values, torch.cat([none, *keys]), torch.cat([none[:, :, :1, :1], *weights])
        )


def _stack_keys(x: Tensor, context: Tensor, values: Tensor, options: dict[str, Any]) -> Any:
    """Put the further key sequences after the batch, so that the layer projects them too."""
    keys = options[_KEY].keys
    if context.shape != keys.shape[1:]:
        raise BindingError(
            "StructureDiffusion's conjunction mode cannot follow a patch that changes the "
            "prompt's length or batch. Set mode to values, or remove that patch."
        )
    return x, torch.cat([context, *(context + keys)]), values


def _average(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor:
    """Eq. 6: the mean of the outputs for the full prompt's keys and each phrase's."""
    own, *others = k.split(len(q))
    out = base = attend(q, own, v, options)
    for keys, weight in zip(others, options[_KEY].weights, strict=True):
        out = torch.addcmul(out, attend(q, keys, v, options) - base, weight)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    return comfy.ldm.modules.attention.optimized_attention(
        q,
        k,
        v,
        options["n_heads"],
        attn_precision=options["attn_precision"],
        transformer_options=options,
    )
