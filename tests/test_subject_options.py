"""Subject Options in a run: masks, second passes, other nodes, and what stays behind."""

import gc
import weakref

import comfy.model_management
import comfy.ops
import folder_paths
import nodes
import pytest
import torch
from hosted import distance, guided, latent, plain, stock
from hypothesis import given as for_all
from hypothesis import strategies as st
from loras import ONE, arguments, bound, half, lora_for, two
from neighbours import check_gradient
from safetensors.torch import save_file
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import extract
from semantic_binding.binding.host.lora import layers
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.methods import lora, sharing
from semantic_binding.binding.methods.subjects import Option
from semantic_binding.binding.spec.choice import choose_subject
from semantic_binding.nodes import reports
from semantic_binding.nodes.prompt import BindPrompt
from semantic_binding.nodes.subjects import SubjectOptions
from test_lora import other_kind
from test_regions import SUBJECTS
from test_sampling import state
from test_weights import fp8_pair, low_vram, poison  # noqa: F401
from tiny import build, tiny_clip, tiny_model

SPEC = extract("a tall woman in a red dress, a short woman in a blue coat, and a bearded man")
LISTED = [(SPEC, subject) for subject in SPEC.subjects]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [
        *((text, 1) for text in ("2", " 2. ", "#2", "\uff12", "2. woman", "short", "woman, blue")),
        *(
            (text, 0)
            for text in ("Tall\u00a0WOMAN\r\n", "\u201cred dress\u201d", "\ufeff(tall:1.2)")
        ),
        ("man", 2),
    ],
)
def test_a_subject_is_named_by_its_number_or_its_words(wanted, index):
    assert choose_subject(LISTED, wanted) == index


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ("woman", "fits 2 subjects"),
        ("dog", "is not a subject"),
        ("4", "is not a"),
        ("", "No subject is named"),
    ],
)
def test_a_wrong_name_lists_the_subjects(wanted, problem):
    with pytest.raises(BindingError, match=rf"(?s){problem}.*1\. woman \(a tall.*3\. man"):
        choose_subject(LISTED, wanted)


@for_all(st.text(max_size=30))
def test_any_name_gives_a_subject_or_the_list(wanted):
    try:
        found = choose_subject(LISTED, wanted)
    except BindingError as error:
        found = str(error).count("\n") - 1
    assert found in range(3)


@torch.inference_mode()
def test_the_nodes_chain_and_read_a_file(tmp_path, monkeypatch, shown):
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"})
    )
    save_file(lora_for("SD15").tensors, tmp_path / "cat.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"<html>")
    (first,) = SubjectOptions.execute("cat", "cat.safetensors").args
    (both,) = SubjectOptions.execute("2", "none", 1.0, half((8, 8))[None], first).args
    positive = BindPrompt.execute(tiny_clip("SD15"), "a cat and a dog", subjects=both).args[0]
    stock(arguments("SD15", [], positive=positive))
    assert "2. dog: in its mask\ncat.safetensors, for 1. cat, acted in its region." in shown[0]
    with pytest.raises(BindingError, match=r"cut\.safetensors is damaged"):
        SubjectOptions.execute("cat", "cut.safetensors")
    with pytest.raises(BindingError, match="got 2 that differ"):
        SubjectOptions.execute("cat", mask=torch.eye(2)[:, None])
    with pytest.raises(BindingError, match="the prompt has none"):
        BindPrompt.execute(tiny_clip("SD15"), "masterpiece", subjects=both)
    with pytest.raises(BindingError, match="two different masks"):
        bound("SD15", [Option("cube", mask=half((2, 2))), Option("1", mask=1 - half((2, 2)))])


@pytest.mark.parametrize("edits", [ONE, f"{SUBJECTS}\n[place] cube: left"])
def test_a_mask_is_its_subjects_share_whatever_the_prompt_says(edits, monkeypatch):
    found = []
    monkeypatch.setattr(
        reports.Audience, "show", lambda _, r, __: found.extend(r.find(sharing.Shared))
    )
    mask = torch.linspace(0, 1, 14).expand(10, -1)
    stock(arguments("SD15", [Option("cube", mask=mask)], edits))
    torch.testing.assert_close(found[0].shares[0, 0], mask, atol=1e-4, rtol=0)


def test_rbind_leaves_a_masked_subject_where_it_is():
    edits = f"cube: red\nball: crimson\n{SUBJECTS}"
    ((_, extra),) = bound("SD15", [Option("ball", mask=half((4, 4)))], edits)
    assert extra[KEY][0].targets.placed == {1}


@pytest.fixture
def reaches(monkeypatch):
    """How much each LoRA counted, per model call."""
    found, adding = [], lora.Adding
    monkeypatch.setattr(lora, "Adding", lambda *a: (found.append(a[2]), adding(*a))[1])
    return found


@pytest.mark.parametrize(
    ("size", "how"),
    [((20, 28), "acted in its mask"), ((12, 12), "acted where the subject was found")],
)
@pytest.mark.parametrize("family", ["SD15", "QwenImage"])
def test_in_a_second_pass_a_mask_holds_unless_the_picture_is_a_crop(
    family, size, how, shown, reaches
):
    first, second = two(family)
    options = [Option("cube", first.lora, 1.0, half((10, 14))), second]
    picture = {"samples": latent(tiny_model(family), 2, size)}
    stock(arguments(family, options, latent_image=picture, denoise=0.4, cfg=1.0))
    assert f"1. cube, {how}" in shown[0]
    (reach,) = reaches
    torch.testing.assert_close(reach.image.sum(1), torch.ones(2, *size))
    assert reach.image[0, 0].round().equal(half(size)) == (size == (20, 28))


@pytest.mark.parametrize("at", [1, 3, 6])
@torch.inference_mode()
def test_a_run_in_two_parts_gives_the_whole_runs_picture(at):
    a, node = (
        arguments("Flux", two("Flux"), size=(4, 6), steps=8, cfg=1.0),
        nodes.KSamplerAdvanced(),
    )
    shared = (8, 1.0, "euler", "normal", a["positive"], a["negative"])
    (first,) = node.sample(a["model"], "enable", 1, *shared, a["latent_image"], 0, at, "enable")
    (whole,) = node.sample(a["model"], "disable", 1, *shared, first, at, 8, "disable")
    assert distance(whole["samples"], stock(a)) < 1e-5


@pytest.mark.parametrize("family", ["SD15", "SD3"])
def test_batching_and_combining_change_nothing(family, monkeypatch):
    a = arguments(family, two(family), steps=2)
    expected = stock(a)
    assert (
        distance(stock(a | {"positive": a["positive"] + bound(family, two(family))}), expected)
        < 1e-4
    )
    monkeypatch.setattr("comfy.samplers.can_concat_cond", lambda one, other: one is other)
    assert distance(stock(a), expected) < 1e-4


def test_at_strength_0_the_loras_keep_their_regions(reaches):
    stock(arguments("SD3", [], positive=bound("SD3", two("SD3"), strength=0.0), cfg=1.0))
    assert reaches[0].image[0, 0].round().equal(half((10, 14)))


def test_tiles_and_a_changed_conditioning_are_reported(shown):
    a = arguments("SD15", two("SD15"), size=(8, 16))
    tiled = a["model"].clone()
    tiled.set_model_unet_function_wrapper(
        lambda run, call: torch.cat(
            [run(x, call["timestep"], **call["c"]) for x in call["input"].chunk(2, -1)], -1
        )
    )
    stock(
        a
        | {"model": tiled, "latent_image": {"samples": latent(tiled, size=(8, 16))}, "denoise": 0.5}
    )
    assert "cube, acted thinly in the whole picture" in shown[0]
    (averaged,) = nodes.ConditioningAverage().addWeighted(a["positive"], a["negative"], 0.5)
    stock(a | {"positive": averaged})
    assert "cube, did not act on the model." in shown[1]


@pytest.mark.parametrize(("family", "kind"), [("SD15", "lora"), ("Flux", "lora"), ("Flux", "loha")])
def test_rbinds_gradient_passes_through_the_loras(family, kind):
    options = two(family) if kind == "lora" else [Option("cube", other_kind(kind, family))]
    options += [Option("cube", mask=half((4, 4)))]
    edits, model = f"cube: red\nball: crimson\n{SUBJECTS}", tiny_model(family)
    x, positive = latent(model), bound(family, options, edits)
    with_loras = check_gradient(model, positive, x)
    assert distance(check_gradient(model, bound(family, options[-1:], edits), x), with_loras) > 0.01
    _, report = guided(arguments(family, [], positive=positive, steps=2))
    assert report.startswith("Guided")
    assert "acted in its mask" in report


@pytest.mark.parametrize("weights", ["fp8", "streamed"])
def test_quantised_and_streamed_weights(weights, poison, low_vram):  # noqa: F811
    marker = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    with torch.inference_mode():
        model, dense = (
            fp8_pair(
                lambda names: comfy.ops.mixed_precision_ops(
                    {name: {"format": "float8_e4m3fn"} for name in names}, torch.float32, True
                ),
                lambda weight, scale: {
                    "weight": weight,
                    "weight_scale": scale,
                    "comfy_quant": marker,
                },
            )
            if weights == "fp8"
            else (build("SD3"), build("SD3"))
        )
    a = arguments("SD3", two("SD3"), model=dense)
    expected = stock(a)
    if weights == "streamed":
        low_vram()
        poison()
    assert distance(stock(a | {"model": model}), expected) < 1e-4
    assert model.model.model_lowvram == (weights == "streamed")


@pytest.mark.parametrize(
    "ending", [None, RuntimeError, comfy.model_management.InterruptProcessingException]
)
@pytest.mark.parametrize("family", ["SD15", "Flux"])
def test_nothing_stays_on_the_model_or_in_memory(family, ending, monkeypatch):
    a, without = (
        arguments(family, two(family), steps=2),
        arguments(family, [], positive=plain(tiny_clip(family))),
    )
    expected, before, held, add = stock(without), state(a["model"]), [], layers._Addition.add

    def adding(addition, *args):
        held.append(weakref.ref(addition._down))
        if ending and len(held) > 20:
            raise ending
        add(addition, *args)

    monkeypatch.setattr(layers._Addition, "add", adding)
    gc.disable()
    try:
        stock(a)
    except BaseException as error:
        ending = None if type(error) is ending else error
    finally:
        alive = [tensor for tensor in held if tensor() is not None]
        gc.enable()
    assert held
    assert not ending
    assert not alive
    assert state(a["model"]) == before
    assert not a["model"].patches
    assert torch.equal(stock(without), expected)
