"""Finding each subject's figure in a picture, from the attention to its words.

Shapes: W words, S members, C channels, h x w positions. docs/characters.md explains the rules.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from .cast import Look

SIDE = 64  # figures are found on a grid of at most this
_PEAK = 0.04  # the share of the picture that counts as a word's peak
_USUAL = 0.25  # the quantile that counts as its background: figures may fill most of a picture
_FIGURE = 0.4  # of the peak: attention above this marks a figure
# Two positions are alike within this share of the side, and of the picture's spread of colours.
_NEAR, _ALIKE = 0.08, 0.5
# A word's claim walks over the figures in steps of this length, and keeps returning to its start.
_STEPS, _STEP, _RETURN = 16, 0.04, 0.1
_PRIOR = 0.02  # enough to decide between two subjects that no word tells apart
_SPECK = 0.1  # of a figure's largest piece
_EDGE = 0.02  # the width of the border between two shares, per side of the picture


def find_figures(maps: Tensor, looks: Sequence[Look], prior: Tensor, picture: Tensor) -> Tensor:
    """Masks (S, h, w), 0 or 1, from the words' maps (W, ., .), the shares that the prompt
    suggests (S, ., .) and the latent (C, ., .)."""
    scale = min(SIDE / max(picture.shape[1:]), 1)
    size = [max(round(side * scale), 1) for side in picture.shape[1:]]
    heat, prior = (F.interpolate(x[None], size, mode="bilinear")[0] for x in (_heat(maps), prior))
    alike = _likeness(F.adaptive_avg_pool2d(picture, (size[0], size[1])))

    def spread(values: Tensor) -> Tensor:
        return (values.flatten(1).float() @ alike.T).view_as(values)

    figures = spread(heat.amax(0, keepdim=True)) > _FIGURE
    for _ in range(2):
        figures = spread(figures) > 0.5
    claims = torch.zeros_like(prior)
    for look, word in zip(looks, heat, strict=True):
        claims[look.member] += look.is_own * word.square()
    claims = spread(claims * figures)
    claims *= figures.sum() / len(claims) / (claims.sum((1, 2), keepdim=True) + 1e-6)
    walked = claims = (claims + _PRIOR * prior) * figures
    density = _blurred(figures.float()) + 1e-6
    for _ in range(_STEPS):
        walked = (_blurred(walked * figures) / density).lerp(claims, _RETURN)
    owners = F.one_hot(walked.argmax(0), len(claims)).movedim(-1, 0).bool() & figures
    return torch.stack([_tidied(own, figures[0] & ~own) for own in owners])


def shared_out(figures: Tensor) -> Tensor:
    """Shares (S, h, w) of the whole picture: each position goes to the nearest figure."""
    side = max(figures.shape[1:])
    far = [
        ndimage.distance_transform_edt(~own) if own.any() else np.full(own.shape, 9.0 * side)
        for own in figures.bool().numpy()
    ]
    return (torch.tensor(np.stack(far)).float() / (-_EDGE * side)).softmax(0)


def enlarged(figures: Tensor, size: tuple[int, int]) -> Tensor:
    """Masks (S, H, W), 0 or 1, with smooth outlines."""
    fine = F.interpolate(figures[None], size, mode="bicubic")[0]
    return ((fine > 0.5) & (fine == fine.amax(0))).float()


def _heat(maps: Tensor) -> Tensor:
    """From 0 at a word's usual level to 1 at its peak. A word that looks everywhere counts less."""
    flat = maps.flatten(1)
    usual = flat.quantile(_USUAL, 1)[:, None, None]
    peak = flat.topk(max(round(_PEAK * flat.shape[1]), 1)).values.mean(1)[:, None, None]
    contrast = 1 - usual / peak
    return ((maps - usual) / (peak - usual + 1e-9)).clamp(0, 1) * contrast / (contrast.max() + 1e-9)


def _likeness(picture: Tensor) -> Tensor:
    """Weights (N, N) that average over the positions which are near and of a like colour."""
    colours = picture.flatten(1).T - picture.mean((1, 2))
    colours /= _ALIKE * colours.square().sum(1).mean().sqrt() + 1e-9
    at = torch.cartesian_prod(*map(torch.arange, picture.shape[1:])) / max(picture.shape[1:])
    points = torch.cat([colours, at / _NEAR], 1)
    return torch.cdist(points, points).square_().mul_(-0.5).softmax(1)


def _blurred(maps: Tensor) -> Tensor:
    sigma = _STEP * max(maps.shape[1:])
    return torch.from_numpy(ndimage.gaussian_filter(maps.numpy(), (0, sigma, sigma)))


def _tidied(own: Tensor, others: Tensor) -> Tensor:
    """Without specks and holes. Another's figure is not a hole."""
    pieces, _ = ndimage.label(own.numpy())
    areas = np.bincount(pieces.ravel())
    areas[0] = 0
    filled = ndimage.binary_fill_holes((areas > _SPECK * areas.max())[pieces])
    return (torch.from_numpy(filled) & ~others).float()
