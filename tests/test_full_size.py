"""Full-size architectures with random weights, and the benchmark's real scorers."""

import gc
import json

import comfy.model_management
import comfy.sd
import comfy.supported_models_base
import pytest
import torch
from comfy import sd1_clip
from comfy.ldm.models.autoencoder import AutoencoderKL
from hosted import guided, stock
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import save_file
from semantic_binding.binding.guidance.targets import Targets, Word
from semantic_binding.binding.host.attention.reading import Reader
from semantic_binding.binding.host.text.conditioning import KEY, Bindings
from semantic_binding.binding.spec import Spec
from semantic_binding.lab import random_models
from semantic_binding.lab.bench import compbench, scorers
from semantic_binding.lab.server import ROOT
from semantic_binding.lab.workflow import load_prompt


@pytest.fixture
def _steady_memory():
    """These models need to know how much is really free."""


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    comfy.model_management.unload_all_models()
    gc.collect()


@pytest.mark.parametrize(
    ("name", "config", "widths", "side", "grids"),
    [
        ("SD15", random_models.SD15, (768, 768), 64, [(16, 16)] * 5),
        pytest.param(
            "SDXL", random_models.SDXL, (2048, 1280), 32, [(8, 8)] * 20, marks=pytest.mark.slow
        ),
        pytest.param(
            "SD3",
            random_models.mmdit(24),
            (4096, 2048),
            32,
            [(16, 16)] * 24,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["SD1.5", "SDXL", "SD3"],
)
def test_a_guided_step(name, config, widths, side, grids, monkeypatch):
    with torch.inference_mode():
        model = random_models.build(name, config)
    text, extra = torch.randn(1, 77, widths[0]), {"pooled_output": torch.randn(1, widths[1])}
    red, cube = (Word("red", (2,)),), (Word("cube", (3,)),)
    bindings = Bindings(Spec(""), Targets((cube,), ((0, red),)), (), text, "")
    arguments = {
        **{"model": model, "seed": 0, "steps": 1, "cfg": 1.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "normal"},
        **{"positive": [[text, extra | {KEY: (bindings,)}]], "negative": [[text, extra]]},
        "latent_image": {"samples": torch.zeros(1, 4, side, side)},
    }
    read, add = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda own, a, w: (read.append(a.layout.grid), add(own, a, w))
    )
    samples, report = guided(arguments, updates=1)
    # With little free memory, blocks run twice.
    assert (read[: len(grids)] if "Memory was short" in report else read) == grids
    assert "skipped" not in report
    assert samples.isfinite().all()
    assert not torch.equal(samples, stock(arguments))


@pytest.fixture(scope="module")
def checkpoint(server):
    """An SD1.5 file, under the name that the template asks for."""
    with torch.inference_mode():
        model = random_models.build("SD15", random_models.SD15, dtype=torch.float16).model
        text = random_models.randomise(sd1_clip.SDClipModel(dtype=torch.float16).transformer)
        sizes = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "z_channels": 4}
        sizes |= {"double_z": True, "in_channels": 3, "out_ch": 3, "resolution": 256}
        vae = random_models.randomise(
            AutoencoderKL(ddconfig=sizes | {"attn_resolutions": []}, embed_dim=4)
        )
    parts = {"model.diffusion_model": model.diffusion_model, "cond_stage_model.transformer": text}
    state = {
        f"{prefix}.{key}": value.half()
        for prefix, part in (parts | {"first_stage_model": vae}).items()
        for key, value in part.state_dict().items()
    }
    path = server.add_model("checkpoints", "v1-5-pruned-emaonly-fp16.safetensors")
    save_file(state, path)
    yield path
    server.post("/free", {"unload_models": True, "free_memory": True})


@pytest.mark.slow
def test_a_checkpoint_file_through_the_stock_loader_and_the_template(server, checkpoint):
    prompt = load_prompt(
        ROOT / "workflows" / "06 R-Bind beside plain - SD1.5.json",
        server.get("/object_info").json(),
    )
    prompt["EmptyLatentImage"]["inputs"] |= {"width": 256, "height": 192}
    for sampler in ("KSampler", "SemBindKSampler"):
        prompt[sampler]["inputs"]["steps"] = 2
    outputs = server.run(prompt)
    report = outputs["SemBindKSampler"]["text"][0]
    assert "(SD1.5: input.7, input.8, output.3, output.4, output.5)" in report
    assert "bench: red\ncar: green" in report
    (plain,), (moved,) = (server.images(outputs[f"{n} picture"]) for n in ("Plain", "Guided"))
    assert plain.size == (256, 192)
    assert plain.tobytes() != moved.tobytes()


@pytest.mark.slow
def test_compbench_resumes_and_refuses_other_settings(server, checkpoint, tmp_path):
    (tmp_path / "color_val.txt").write_text("a red cup and a blue book\n")
    (tmp_path / "spatial_val.txt").write_text("a cup on the left of a book\n")
    options = ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--size", "128"]
    options += ["--sets", "color", "spatial", "--methods", "plain", "fast", "--seeds", "1"]
    options += ["--checkpoint", checkpoint.name, "--server", server.url, server.url, "--steps", "1"]
    compbench.main(options)
    lost, *kept = sorted(tmp_path.rglob("*.png"))
    times = [file.stat().st_mtime_ns for file in kept]
    lost.unlink()
    compbench.main(options)
    assert lost.exists()
    assert [file.stat().st_mtime_ns for file in kept] == times
    scores = json.loads((tmp_path / "out" / "scores.json").read_text())
    assert [[*scores[method]] for method in ("plain", "fast")] == [["color", "spatial"]] * 2
    with pytest.raises(SystemExit, match="other settings"):
        compbench.main([*options[:-1], "2"])


@pytest.mark.slow
def test_blip_prefers_the_right_colours():
    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).ellipse((20, 110, 180, 270), "red")
    ImageDraw.Draw(image).rectangle((215, 115, 365, 265), "blue")
    right = scorers.attribute_score(image, "a red circle and a blue square")
    assert right > 0.5 > scorers.attribute_score(image, "a green circle and a yellow square")


@pytest.mark.slow
def test_the_detector_tells_left_from_right():
    from skimage import data

    image = Image.new("RGB", (1024, 512))
    for at, photograph in enumerate((data.chelsea(), data.astronaut())):
        image.paste(ImageOps.fit(Image.fromarray(photograph), (512, 512)), (512 * at, 0))
    assert scorers.position_score(image, "a cat on the left of a woman") > 0.9
    assert scorers.position_score(image, "a cat on the right of a woman") == 0
    assert scorers.position_score(image, "a cat on the left of a giraffe") == 0
    assert scorers.position_score(image, "a cat on the left of a butterfly") is None


def test_compbench_questions_and_places():
    assert scorers.questions("a red bench and a green car") == ["a red bench?", "a green car?"]
    left, right = torch.tensor([[0.0, 0, 100, 100], [300, 50, 400, 150]])
    assert [scorers.placement(left, right, way) for way in ((0, -1), (0, 1), (-1, 0))] == [1, 0, 0]
    assert scorers.placement(left, left + torch.tensor([50, 0, 50, 0]), (0, -1)) == pytest.approx(
        0.3
    )
