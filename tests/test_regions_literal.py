"""Bind Prompt on every family's tiny model, against a literal version with a dense mask."""

import node_helpers
import pytest
import torch
from hosted import distance, inputs, latent, plain, stock
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.models.families import family_of
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods import sharing
from test_regions import PROMPT, SUBJECTS, bind
from tiny import FAMILIES, UNETS, build, tiny_clip, tiny_model


def dense(family, model, conditioning, size, shares_seen, cfg, strength):
    """A model whose every attention is a full softmax, with the bias written out cell by cell."""
    ((tensor, extra),) = conditioning
    (bindings,) = extra[KEY]
    ((_, prepared),) = bindings.prepared.values()
    gains, length = family_of(model).regions_for(architecture_of(model)).gains, tensor.shape[1]
    patch = 1 if family in ("Flux2", "Klein") else 2
    tokens = 512 if patch == 1 else length
    start = -(-tokens // 32) * 32 if family == "ZImage" else tokens
    layers = iter(site.module for site in architecture_of(model).sites)

    def attend(_, q, k, v, heads, mask=None, *, transformer_options, skip_reshape=False, **more):
        def split(x):
            return x.float().reshape(*x.shape[:2], heads, -1).transpose(1, 2)

        dtype, (q, k, v) = q.dtype, (x.float() if skip_reshape else split(x) for x in (q, k, v))
        logits = q @ k.mT / q.shape[-1] ** 0.5
        if mask is not None:
            logits += mask[:, None] if mask.ndim == 3 else mask
        if family in UNETS:
            cells, first = q.shape[2], 0
            is_site = k.shape[2] == length
        else:
            cells, first = -(-size[0] // patch) * -(-size[1] // patch), start
            is_site = k.shape[2] >= start + cells
        shares, near = (x.flatten(2) for x in shares_seen.pop(0)[:2]) if is_site else ([], [])
        rows = slice(-2, None)  # the host puts the positive last
        for number, member in enumerate(prepared.cast.members if is_site else ()):
            share = shares[:, number, None]
            bias = torch.where(share > 0.5, gains.own * near[:, number, None], gains.rival) * (
                2 * share - 1
            )
            bias *= strength
            for position in member.words:
                word = position + tokens - length
                logits[rows, :, first : first + cells, word] += bias
                if family not in UNETS:
                    logits[rows, :, word, first : first + cells] += bias
        out = base = logits.softmax(-1) @ v
        if is_site and family in UNETS:
            layer, replacing, out = next(layers), 0.55 * (1 - 1 / cfg), base.clone()
            for number, (text, _) in enumerate(prepared.apart):
                keys, values = (split(to(text.to(dtype))) for to in (layer.to_k, layer.to_v))
                own = (q @ keys.mT / q.shape[-1] ** 0.5).softmax(-1) @ values
                lead = shares[:, number, None, :, None] - 0.5
                weight = (replacing * 2 * lead.relu() + (0.6 - replacing) * lead) / 0.6
                out[rows] += strength * weight * (own - base)[rows]
        return out.transpose(1, 2).flatten(2).to(dtype)

    patched = model.clone()
    patched.model_options["transformer_options"]["optimized_attention_override"] = attend
    return patched


def assert_literal(
    monkeypatch, family, model=None, more=None, tolerance=2e-5, size=(13, 19), strength=1.0
):
    model, seen, change = model or tiny_model(family), [], sharing._Sharing.change

    def recording(tap, attention):
        changed = change(tap, attention)
        seen.append(tap._part.state.on(attention.layout.grid))
        return changed

    monkeypatch.setattr(sharing._Sharing, "change", recording)
    # Beside a reference image, only stated places give the whole bias.
    places = "\n[place] cube: left\n[place] ball: right" * ("reference_latents" in (more or {}))
    conditioning = bind(family, SUBJECTS + places, strength)
    positive, negative, unbound = (
        node_helpers.conditioning_set_values(c, more or {})
        for c in (
            conditioning,
            *(plain(tiny_clip(family), p) for p in (PROMPT.replace("red", "a"), PROMPT)),
        )
    )
    cfg = 3.0 if negative[0][0].shape == positive[0][0].shape else 1.0  # one batch either way
    arguments = inputs(family, size, batch=2, steps=1, model=model, negative=negative, cfg=cfg)
    actual = stock(arguments | {"positive": positive})
    assert len(seen) == len(architecture_of(model).sites)
    literal = dense(family, model, conditioning, size, seen, cfg, strength)
    expected = stock(arguments | {"positive": unbound, "model": literal})
    assert not seen
    effect = distance(stock(arguments | {"positive": unbound}), expected)
    assert distance(actual, expected) < min(tolerance, effect / 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_a_dense_mask_at_an_odd_size_in_a_batch(family, monkeypatch):
    """Z-Image and Krea 2 have grouped queries."""
    assert_literal(monkeypatch, family)


@pytest.mark.parametrize("family", FAMILIES)
def test_equals_a_dense_mask_in_fp16(family, monkeypatch):
    with torch.inference_mode():
        half = build(family, dtype=torch.float16)
    assert_literal(monkeypatch, family, half, tolerance=1e-2, size=(7, 9), strength=2.0)


@pytest.mark.parametrize("family", ["Flux", "Flux2", "Klein", "QwenImage", "Krea2"])
def test_equals_a_dense_mask_with_reference_images(family, monkeypatch):
    references = [latent(tiny_model(family), size=(6, 10), seed=3)]
    assert_literal(monkeypatch, family, more={"reference_latents": references})


def test_equals_a_dense_mask_beside_the_hosts_own_mask(monkeypatch):
    length = plain(tiny_clip("Flux"), PROMPT)[0][0].shape[1] + 7 * 10
    mask = torch.randn(1, length, length, generator=torch.manual_seed(0))
    assert_literal(
        monkeypatch, "Flux", more={"attention_mask": mask, "attention_mask_img_shape": (7, 10)}
    )
