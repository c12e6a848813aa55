"""The attention that a gradient pass uses, where the host does not use PyTorch's."""

import sys

import comfy.model_management
import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from hosted import bound, distance, gradients, latent
from semantic_binding.binding.host.autograd import backend
from test_patches import patched
from tiny import tiny_clip, tiny_model


@pytest.mark.parametrize("family", ["SD15", "QwenImage", "ZImage"])
def test_where_the_host_avoids_pytorch_attention_so_does_the_gradient(family, monkeypatch):
    model = patched("ZImageFunControlnet") if family == "ZImage" else tiny_model(family)
    conditioning, x = bound(tiny_clip(family)), [latent(model)]
    ((expected, _),) = gradients(model, conditioning, x)
    usual = attention.optimized_attention
    for module in [m for name, m in sys.modules.items() if name.startswith("comfy.")]:
        for name in {"optimized_attention", "optimized_attention_masked"} & vars(module).keys():
            monkeypatch.setattr(module, name, attention.attention_split)
    monkeypatch.setattr(comfy.model_management, "ENABLE_PYTORCH_ATTENTION", False)
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", None)
    monkeypatch.setattr(backend, "_LOGITS", 2**13)
    for frugal in (False, True):
        assert distance(gradients(model, conditioning, x, frugal=frugal)[0][0], expected) < 1e-3
    assert attention.optimized_attention is attention.attention_split is not usual


def test_the_gradients_attention_is_upcast_where_the_hosts_is(monkeypatch):
    monkeypatch.setattr(comfy.model_management, "ENABLE_PYTORCH_ATTENTION", False)
    q = torch.full((1, 4, 8), 200.0, dtype=torch.float16, requires_grad=True)
    attend = backend.differentiable_backend()
    assert attend(q, q, q, 1).isnan().all()
    monkeypatch.setattr(attention, "FORCE_UPCAST_ATTENTION_DTYPE", {torch.float16: torch.float32})
    assert torch.autograd.grad(attend(q, q, q, 1).sum(), q)[0].isfinite().all()
