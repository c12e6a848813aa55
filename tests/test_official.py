"""ComfyUI's ten most used image templates with one Bind Prompt, through its page and server.

They need a recent host, and the package comfyui-workflow-templates-json.
"""

import json
from pathlib import Path

import browser
import pytest
from comfyui_version import __version__
from packaging.version import Version
from PIL import Image
from semantic_binding.lab.server import copy_pack, serve

FOLDER = Path(pytest.importorskip("comfyui_workflow_templates_json").__path__[0], "templates")
pytestmark = pytest.mark.skipif(Version(__version__) < Version("0.33"), reason="an old host")

PROMPT = "a woman in a red dress and a man in a blue suit"
# By a part of the model file's name; the first counts.
FAMILIES = {
    **{"flux3": "Flux3", "moss": "MOSS", "ideogram_4.6": "Ideogram46", "sd_xl": "SDXL"},
    **{"z_image": "ZImage", "krea2": "Krea2", "klein": "Klein", "flux2": "Flux2", "fill": "Fill"},
    **{"qwen_image_2.1": "QwenImage21", "qwen": "QwenImage", "firered": "QwenImage"},
    "anima": "Anima",
}
LOADERS = {"UNETLoader": 0, "CLIPLoader": 1, "DualCLIPLoader": 1, "VAELoader": 2}
TO_PROMPT = """async (graph) => {
  await app.loadGraphData(graph);
  return (await app.graphToPrompt()).output;
}"""


def most_used():
    """Those that run locally on this host, and have a prompt."""
    groups = json.loads((FOLDER / "index.json").read_bytes())
    names = [
        (template.get("usage", 0), template["name"])
        for group in groups
        for template in group["templates"]
        if group["type"] == "image"
        and template.get("openSource")
        and Version(template.get("minComfyUIVersion", "0")) <= Version(__version__)
        and b"TextEncode" in (FOLDER / f"{template['name']}.json").read_bytes()
    ]
    return [name for _, name in sorted(names, reverse=True)[:10]]


@pytest.fixture(scope="module")
def server():
    def install(folder):
        pack = copy_pack(folder)
        (folder / "tiny_loader.py").symlink_to(Path(__file__).with_name("tiny_loader.py"))
        return pack

    with serve(install=install) as running:
        picture = Image.radial_gradient("L").convert("RGBA")
        picture.paste((0, 0, 0, 0), (0, 0, 256, 192))  # for inpainting
        picture.save(running.base / "input" / "picture.png")
        yield running


@pytest.fixture(scope="module")
def page(server):
    with browser.chromium() as chromium, browser.opened(chromium, server) as opened:
        yield opened


def links(node):
    return {name: link for name, link in node["inputs"].items() if isinstance(link, list)}


def rewire(graph, source, replacement, slot=0):
    for node in graph.values():
        node["inputs"] |= {
            name: replacement for name, link in links(node).items() if link == [source, slot]
        }


def upstream(graph, key):
    found = {key: graph[key]}
    for source, _ in links(graph[key]).values():
        found |= upstream(graph, source)
    return found


def made_tiny(graph):
    """Tiny models, no LoRA, a small picture and two steps."""
    given = {name: value for node in graph.values() for name, value in node["inputs"].items()}
    file = given.get("unet_name") or given["ckpt_name"]
    family = next(family for part, family in FAMILIES.items() if part in file.lower())
    graph["tiny"] = {"class_type": "TinyLoader", "inputs": {"family": family}}
    for key, node in graph.items():
        if node["class_type"] in LOADERS:
            rewire(graph, key, ["tiny", LOADERS[node["class_type"]]])
        elif node["class_type"] == "CheckpointLoaderSimple":
            node |= graph["tiny"]
        elif node["class_type"].startswith("LoraLoader"):
            for slot, name in enumerate(sorted(links(node), reverse=True)):  # model, clip
                rewire(graph, key, node["inputs"][name], slot)
        elif node["class_type"] == "LoadImage":
            node["inputs"]["image"] = "picture.png"
        side = 256 if node["class_type"] == "Ideogram4Scheduler" else 128  # its least
        small = {"steps": 2, "width": side, "height": side}
        node["inputs"] |= {name: small[name] for name in small.keys() & node["inputs"].keys()}


def with_bind_prompt(graph):
    """In place of the positive CLIP Text Encode, or after any other positive encoder."""
    guider = next(n for n in graph.values() if n["class_type"].endswith(("KSampler", "Guider")))
    node = guider
    while "TextEncode" not in node["class_type"]:
        key, _ = node["inputs"].get("positive") or node["inputs"]["conditioning"]
        node = graph[key]
    inputs = {"clip": node["inputs"]["clip"], "text": PROMPT, "strength": 1.0, "edits": ""}
    rewire(graph, key, ["bind", 0])
    if node["class_type"] != "CLIPTextEncode":
        node["inputs"]["prompt"], inputs["conditioning"] = PROMPT, [key, 0]
    graph["bind"] = {"class_type": "SemBindPrompt", "inputs": inputs}


@pytest.mark.parametrize("name", most_used())
def test_a_template_gives_a_bound_picture(name, page, server):
    graph = page.evaluate(TO_PROMPT, json.loads((FOLDER / f"{name}.json").read_bytes()))
    save = next(key for key, node in graph.items() if node["class_type"].startswith("SaveImage"))
    graph = upstream(graph, save)
    made_tiny(graph)
    with_bind_prompt(graph)
    log, pictures, reports = server.base / "server.log", [], []
    for strength in (0.0, 1.0):
        graph["bind"]["inputs"]["strength"] = strength
        start = len(log.read_bytes())
        pictures += server.images(server.run(upstream(graph, save))[save])
        reports.append(b"Regions acted" in log.read_bytes()[start:])
    assert reports == [False, True]
    plain, bound = pictures
    assert plain.size == bound.size
    assert plain.tobytes() != bound.tobytes()
