"""Where each subject is in a picture that exists, with one pass of the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import BindingError
from ..guidance.cast import Cast, marks_of
from ..guidance.masks import SIDE, enlarged, find_figures
from ..guidance.regions import Regions, noun_maps, resized
from ..host.attention.attending import Attention
from ..host.attention.calls import ModelCall
from ..host.attention.taps import Tap
from ..host.models import architecture_of
from ..host.models.architecture import Site
from ..host.models.families import family_of
from ..host.sampling.looking import look_at, picture_size, predict
from ..host.text.conditioning import KEY, area_of
from ..host.types import Cond, Conditioning, Options, Patcher
from ..spec.choice import choose_subject
from .sharing import Prepared

# Most of the noise is gone, so the picture is plain to see, and the model still attends to words.
PROGRESS = 0.7


@dataclass(frozen=True, eq=False)
class Found:
    number: int  # of the subject, from 1
    name: str
    masks: Tensor  # (B, H, W), 0 or 1
    by_words: bool  # it has words that no other subject has


class _Looking(Tap):
    def __init__(self, sites: Sequence[Site], words: Tensor | None) -> None:
        self.changes, self._words = set(sites), words
        self.maps: list[Tensor] = []

    def change(self, attention: Attention) -> Attention:
        if self._words is not None:
            q, k, mask = attention.rows(slice(None))
            self.maps.append(noun_maps(q, k, mask, attention.layout, self._words, SIDE).cpu())
        return attention


def figures_in(
    model: Patcher, cond: Cond, offset: int, cast: Cast, x: Tensor, sigma: Tensor, options: Options
) -> Tensor | None:
    """Masks (B, S, h, w) over the cond's area. None if another patch hides the attention."""
    if not cast.looks:
        return None
    architecture = architecture_of(model)
    sites = architecture.choose(family_of(model).regions_for(architecture).layers)
    words = marks_of([look.positions for look in cast.looks])
    taps: list[_Looking] = []

    def tap_for(call: ModelCall) -> Tap:
        taps.append(_Looking(sites, call.over_text(cond, words.to(x.device), offset)))
        return taps[-1]

    pictures = predict(model, cond, x, sigma, options, tap_for)
    if pictures is None or len(taps) != 1 or not taps[0].maps:
        return None
    finest = max((maps.shape[2], maps.shape[3]) for maps in taps[0].maps)
    maps = torch.stack([resized(maps, finest) for maps in taps[0].maps]).mean(0)
    prior = Regions(cast, finest, True, torch.device("cpu")).start().shares[0]
    return torch.stack(
        [
            find_figures(own, cast.looks, prior, picture.flatten(0, -3))
            for own, picture in zip(maps, pictures.float().nan_to_num(0, 0, 0).cpu(), strict=True)
        ]
    )


def subject_masks(
    model: Patcher, conditioning: Conditioning, latent: Tensor, which: str
) -> list[Found]:
    """Those of all subjects, or of the one that `which` names, at the picture's size."""
    prompts = {
        bindings.spec: prepared.cast
        for tensor, extra in conditioning
        for bindings in extra.get(KEY, ())
        for _, prepared in bindings.prepared.values()
        if isinstance(prepared, Prepared) and bindings.holds_for(tensor)
    }
    if not prompts:
        raise BindingError(
            "Subject Masks needs the conditioning of Bind Prompt, with a prompt that describes "
            "the picture. Connect it directly, in place of CLIP Text Encode."
        )
    listed = [(s, one) for s, cast in prompts.items() for one in s.subjects[: len(cast.members)]]
    if not listed:
        raise BindingError(
            "The prompt has no subject, so there is nothing to mask. Name one in Bind Prompt, as "
            'in "a woman in a red dress".'
        )
    chosen = choose_subject(listed, which) if which.strip() else None
    if not latent.any():
        raise BindingError(
            "The latent is empty. Connect a sampler's result, or a picture through VAE Encode."
        )
    size, masks = picture_size(model, latent), {}

    def read(conds: list[Cond], x: Tensor, sigma: Tensor, options: Options) -> None:
        for cond, bindings in ((c, b) for c in conds for b in c.get(KEY, ())):
            cast = prompts.get(spec := bindings.spec)
            if (
                cast
                and cast.members
                and spec not in masks
                and bindings.holds_for(cond["cross_attn"])
            ):
                figures = figures_in(model, cond, bindings.offset, cast, x, sigma, options)
                if figures is None:
                    raise BindingError(
                        "Subject Masks cannot read this model's attention. Use a latent of one "
                        "frame, and connect the model before any node that tiles the picture or "
                        "merges tokens."
                    )
                masks[spec] = _placed(figures, cond, x, size)

    look_at(model, conditioning, latent, PROGRESS, read)
    found = [
        (member.name, masks[spec][:, at], any(w.is_own and w.member == at for w in cast.looks))
        for spec, cast in prompts.items()
        for at, member in enumerate(cast.members)
    ]
    return [Found(at + 1, *one) for at, one in enumerate(found) if chosen in (at, None)]


def _placed(figures: Tensor, cond: Cond, x: Tensor, size: tuple[int, int]) -> Tensor:
    """Masks of a cond's area, within the whole picture."""
    scale, area = size[0] // x.shape[-2], cond.get("area")
    top, left = (scale * at for at in (area[-2:] if area else (0, 0)))
    height, width = (scale * side for side in area_of(cond, x))
    fine = torch.stack([enlarged(own, (height, width)) for own in figures])
    return F.pad(fine, (left, size[1] - left - width, top, size[0] - top - height))
