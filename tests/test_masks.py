"""Subject Masks, and what the trained models show of it and of two LoRAs."""

import nodes
import pytest
import torch
from hosted import latent, plain
from loras import ONE, bound
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.guidance.cast import Look
from semantic_binding.binding.guidance.masks import enlarged, find_figures, shared_out
from semantic_binding.lab.bench import characters as bench
from semantic_binding.lab.ground import characters, faces
from semantic_binding.nodes.subjects import SubjectMasks
from test_regions import PROMPT
from tiny import FAMILIES, tiny_clip, tiny_model

masks_of = torch.inference_mode()(SubjectMasks.execute)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_mask_per_subject_and_picture_at_the_pictures_size(family):
    model, positive = tiny_model(family), bound(family, [])
    pictures = {"samples": latent(model, 2, (9, 12))}
    masks, preview = masks_of(model, positive, pictures).args
    size = [side * (16 if family in ("Flux2", "Klein") else 8) for side in (9, 12)]
    assert ([*masks.shape], [*preview.shape]) == ([4, *size], [2, *size, 3])
    assert set(masks.unique().tolist()) <= {0, 1}
    assert not (masks[0] * masks[1]).any()
    assert masks_of(model, positive, pictures, "ball").args[0].equal(masks[1::2])


def test_a_lone_subject_and_a_prompt_in_an_area():
    model, picture = tiny_model("SD15"), {"samples": latent(tiny_model("SD15"))}
    (area,) = nodes.ConditioningSetArea().append(bound("SD15", [], ONE), 64, 128, 64, 0, 1.0)
    (mask,) = masks_of(model, area, picture).args[0]
    assert mask[:, 64:].any()
    assert not mask[:, :64].any()


def test_what_cannot_be_masked_is_named():
    model, positive = tiny_model("SD15"), bound("SD15", [])
    picture = {"samples": latent(model)}
    for given, cause in [
        ((plain(tiny_clip("SD15"), PROMPT), picture), "needs the conditioning of Bind Prompt"),
        ((bound("SD15", [], ""), picture), "has no subject"),
        ((positive, {"samples": torch.zeros(1, 4, 8, 8)}), "latent is empty"),
        ((positive, picture, "dog"), r"2\. ball"),
    ]:
        with pytest.raises(BindingError, match=cause):
            masks_of(model, *given)


def test_figures_in_a_busy_picture_are_clean_and_the_background_is_nobodys():
    """Colours say nothing, no word tells the two apart, and the maps have a speck and a hole."""
    generator, true = torch.Generator().manual_seed(0), torch.zeros(2, 32, 32)
    true[0, 4:30, 3:13] = true[1, 4:30, 19:29] = 1
    maps = true.sum(0) + 0.2 * torch.rand(2, 32, 32, generator=generator)
    maps[:, 0, 16], maps[:, 15:17, 7:9] = 1, 0
    prior = torch.eye(2)[:, None]
    picture = torch.randn(16, 96, 96, generator=generator)
    figures = find_figures(maps, [Look(0, (1,), False), Look(1, (2,), False)], prior, picture)
    masks = enlarged(figures, (32, 32))
    assert ((masks * true).sum((1, 2)) / masks.maximum(true).sum((1, 2))).min() > 0.75
    assert masks[0, 15:17, 7:9].all()
    assert not masks[:, :2].any()
    assert shared_out(figures).argmax(0)[0, [0, -1]].tolist() == [0, 1]


@pytest.mark.parametrize("name", faces.MODELS)
def test_masks_fit_the_figures_of_a_trained_model(name):
    found = bench.overlaps(name, characters.captions("same", 2, True), 0, batch=3)
    assert len(found) >= 8
    assert sum(found) / len(found) > 0.75


@pytest.mark.parametrize("sampling", [{}, {"denoise": 0.6, "steps": 10}])
@pytest.mark.parametrize("name", faces.MODELS)
def test_two_trained_loras_keep_their_faces_apart(name, sampling):
    prompts = bench.two_of_a_noun("same", 2, True)
    assert sum(bench.faces_right(name, bench.subject_options, prompts, 0, 5, **sampling)) >= 8
