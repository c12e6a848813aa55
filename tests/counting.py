"""A gradient pass at real size on the meta device, and the most memory that it holds."""

import weakref
from unittest import mock

import comfy.model_management
import comfy.ops
import comfy.sampler_helpers
import comfy.samplers
import torch
from semantic_binding.binding.guidance.bias import Bias
from semantic_binding.binding.host.attention.attending import Mixture
from semantic_binding.binding.host.attention.reading import ReadingPass
from semantic_binding.binding.host.attention.taps import Tap
from semantic_binding.binding.host.attention.texts import OtherTexts
from semantic_binding.binding.host.autograd.gradient import GradientPass
from semantic_binding.lab import random_models
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")


class Peak(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.live, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.split(".")[0] in ("_local_scalar_dense", "item", "is_nonzero"):
            return func(*args) if args[0].device != META else True
        out = func(*args, **kwargs or {})
        given = {x.untyped_storage()._cdata for x in tree_leaves(args) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if torch.is_tensor(x)):
            if (key := storage._cdata) not in given | self.live.keys() and "set_" not in str(func):
                self.live[key] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, key)
                self.most = max(self.most, sum(self.live.values()))
        return out


class Regions(Tap):
    """What the regions of so many subjects do to each attention."""

    def __init__(self, call, subjects):
        self.changes, self.subjects = set(call.architecture.sites), subjects
        texts = subjects * call.architecture.takes_other_text
        self.texts = [call.c["c_crossattn"][:1] for _ in range(texts)]

    def change(self, a):
        cells = a.layout.grid[0] * a.layout.grid[1]
        gains, words = (a.q.new_zeros(len(a.q), self.subjects, n) for n in (cells, a.layout.tokens))
        if not self.texts:
            return a.biased(Bias(gains, words))
        mixture = Mixture(slice(None), gains[..., None].unbind(1), gains[:, 0, :, None])
        return a.biased(Bias(gains, words), (OtherTexts(self.texts, META).keys(a, False), mixture))


def fused(q, k, v, attn_mask=None, scale=None, **_):
    """As on a graphics card: no logits are kept."""
    k, v = (
        x.repeat_interleave(q.shape[1] // x.shape[1], 1) if x.shape[1] < q.shape[1] else x
        for x in (k, v)
    )
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(q, k, v, attn_mask=attn_mask, scale=scale)[0]


def on_meta(build):
    with META, mock.patch.object(random_models, "randomise"):
        model = build()
    model.model.to(META).requires_grad_(False)
    return model


def counted(model, architecture, sites, conditioning, shape, frugal, subjects=0):
    """The peak in bytes, and the reading pass and the cond that it was counted for."""
    x = torch.zeros(shape, device=META)
    conds = {"positive": comfy.sampler_helpers.convert_cond(conditioning)}
    model.model.current_patcher = model
    with torch.inference_mode(), mock.patch.object(torch, "autocast"):  # which has no meta device
        (cond,) = comfy.samplers.process_conds(model.model, x, conds, META)["positive"]
    reading = ReadingPass(
        model, architecture, sites, lambda call: [Regions(call, subjects)] * bool(subjects)
    )
    cut, sigma = GradientPass(reading), x.new_zeros(len(x))
    cut.frugal = frugal
    with (
        mock.patch.object(comfy.ops, "scaled_dot_product_attention", fused),
        mock.patch.object(comfy.model_management, "get_free_memory", return_value=10**15),
        Peak() as peak,
    ):
        cut.gradient(cond, lambda a: [a.sum((1, 2, 3))] * 2, x, sigma, model.model_options)
    return peak.most, reading, cond
