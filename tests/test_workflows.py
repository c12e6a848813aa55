"""The templates, and workflows that 0.1.0 stored: they open whole, and they run."""

import json
import re
from itertools import combinations, count

import browser
import pytest
from PIL import Image
from semantic_binding.binding.extract import extract
from semantic_binding.lab import demo
from semantic_binding.lab.server import ROOT
from semantic_binding.lab.workflow import load_prompt

TEMPLATES = sorted((ROOT / "workflows").glob("*.json"))
STORED = sorted((ROOT / "tests" / "stored" / "0.1.0").glob("*.json"))
LOADERS = {"CheckpointLoaderSimple": None, "UNETLoader": 0, "CLIPLoader": 1, "VAELoader": 2}
SEEDS = count()
REPLY = json.dumps({"objects": {"sailor": ["old"], "coat": ["yellow"], "gull": ["grey"]}})


def each(*paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def info(server):
    for path in [*TEMPLATES, *STORED]:
        for node in json.loads(path.read_bytes())["nodes"]:
            for model in node["properties"].get("models", []):
                server.add_model(model["directory"], model["name"]).touch()
    Image.new("RGB", (256, 256), "red").save(server.base / "input" / "example.png")
    return server.get("/object_info").json()


def read(path, info):
    workflow = json.loads(path.read_bytes())
    if "TextGenerate" in {node["type"] for node in workflow["nodes"]} - info.keys():
        pytest.skip("this host has no TextGenerate")
    return workflow, load_prompt(path, info)


@each(*TEMPLATES)
def test_a_template_has_a_card_a_note_a_start_no_clutter_and_work_to_do(path):
    workflow = json.loads(path.read_bytes())
    assert path.with_suffix(".jpg").exists()
    assert "Note" in {node["type"] for node in workflow["nodes"]}
    assert workflow["groups"][0]["title"].startswith("Start here")
    assert "null" not in path.read_text(encoding="utf-8").replace('"link": null', "")
    readers = ("SemBindPrompt", "SemBindExtract", "SemBindLLMPrompt")
    first = next(node for node in workflow["nodes"] if node["type"] in readers)
    assert len(extract(first["widgets_values"][0]).subjects) > 1  # or it would show nothing


@each(*TEMPLATES, *STORED, *demo.WORKFLOW.parent.glob("*.json"))
def test_a_workflow_opens_with_every_value_and_wire(info, page, server, path):
    workflow, stored = read(path, info)
    browser.show(page, workflow)
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    keys = {str(node["id"]): node.get("title", node["type"]) for node in workflow["nodes"]}
    assert {keys[number] for number in prompt} == stored.keys()
    for number, node in prompt.items():
        shown = {
            k: [keys[v[0]], v[1]] if isinstance(v, list) else v for k, v in node["inputs"].items()
        }
        if node["class_type"] != "TextGenerate":  # whose inputs depend on its values
            assert shown.items() >= stored[keys[number]]["inputs"].items()
    server.post("/queue", {"delete": [server.queue(prompt)]})
    if path in TEMPLATES:
        boxes = page.evaluate("app.graph.nodes.map((node) => [...node.pos, ...node.size])")
        assert max(x + width for x, _, width, _ in boxes) - min(x for x, *_ in boxes) < 1600 / 0.75
        for (x, y, w, h), (x2, y2, w2, h2) in combinations(boxes, 2):
            assert x + w <= x2 or x2 + w2 <= x or y + h <= y2 or y2 + h2 <= y


def on_a_tiny_model(prompt):
    """A model of the proving ground stands in for the loaders, and a fixed reply for the LLM."""
    is_joint = any(node["class_type"] == "EmptySD3LatentImage" for node in prompt.values())
    name = "mmdit" if is_joint else "unet_grounded"
    tiny = {"tiny": {"class_type": "SemBindGroundLoader", "inputs": {"name": name}}}

    def wired(value):
        if not isinstance(value, list) or (kind := prompt[value[0]]["class_type"]) not in (
            *LOADERS,
            "TextGenerate",
        ):
            return value
        return REPLY if kind == "TextGenerate" else ["tiny", LOADERS[kind] or value[1]]

    small = {"steps": 2, "width": 256, "height": 256, "lora_name": "none"}
    small["seed"] = next(SEEDS)  # a cached node has no report
    for key, node in prompt.items():
        if node["class_type"] not in (*LOADERS, "TextGenerate"):
            inputs = {name: small.get(name, wired(value)) for name, value in node["inputs"].items()}
            tiny[key] = {
                "class_type": node["class_type"].replace("SD3Latent", "Latent"),
                "inputs": inputs,
            }
    return tiny


def runs(server, prompt):
    outputs = server.run(on_a_tiny_model(prompt))
    for key, node in prompt.items():
        if node["class_type"] == "SaveImage":
            assert server.images(outputs[key])[0].getbbox()
        if node["class_type"] == "SemBindKSampler":
            assert "Guided" in outputs[key]["text"][0]
    assert any(node["class_type"] == "SaveImage" for node in prompt.values())


@each(*TEMPLATES, *STORED)
def test_a_workflow_runs(info, server, path):
    runs(server, read(path, info)[1])


def test_the_api_examples_of_today_and_of_the_first_release_run(server):
    text = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    runs(server, json.loads(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1]))
    runs(server, json.loads((ROOT / "tests" / "stored" / "api_0.1.0.json").read_bytes()))
