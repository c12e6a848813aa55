"""The editor and the templates, in Chromium against the real server."""

import itertools
import json
import re

import browser
import pytest
from playwright.sync_api import expect
from semantic_binding.lab import demo
from semantic_binding.lab.server import ROOT
from semantic_binding.lab.workflow import load_prompt

TEMPLATES = sorted((ROOT / "workflows").glob("*.json"))
SEEDS = itertools.count()
MARKUP = "<img src=x onerror=window.ran=1>"
SAMPLER = {"model": ["load", 0], "positive": ["encode", 0], "negative": ["negative", 0]}
GRAPH = {
    "extract": {"type": "SemBindExtract", "values": {"text": "a red ring and a blue cross"}},
    "edit": {"type": "SemBindEdit", "links": {"spec": ["extract", 0]}},
    "load": {"type": "SemBindGroundLoader"},
    "encode": {"type": "SemBindEncode", "links": {"clip": ["load", 1], "spec": ["edit", 0]}},
    "negative": {"type": "CLIPTextEncode", "links": {"clip": ["load", 1]}},
    "empty": {"type": "EmptyLatentImage", "values": {"width": 256, "height": 256}},
    "sample": {"type": "SemBindKSampler", "links": SAMPLER | {"latent_image": ["empty", 0]}},
    "decode": {"type": "VAEDecode", "links": {"samples": ["sample", 0], "vae": ["load", 2]}},
    "save": {"type": "SaveImage", "links": {"images": ["decode", 0]}},
}
for column, node in enumerate(GRAPH.values()):
    node |= {"at": [100 + 440 * column, 200], "size": [400, 500 if column < 2 else 0]}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture(params=["classic", "nodes 2.0"])
def page(request, chromium, server):
    with browser.opened(chromium, server, nodes_2=request.param != "classic") as opened:
        opened.evaluate(browser.BUILD, GRAPH)
        expect(opened.locator("[data-node-id]").first).to_have_count(
            int(request.param != "classic")
        )
        yield opened
        assert not opened.errors, opened.errors[0]


def widget(page, kind, name, *value):
    script = """([kind, name, ...value]) => {
      const node = app.graph.nodes.find((n) => n.type === kind);
      const found = node.widgets.find((w) => w.name === name);
      if (value.length) found.value = value[0];
      return found.value;
    }"""
    return page.evaluate(script, [kind, name, *value])


def word(page, text):
    return page.locator(".sembind-prompt").get_by_role("button", name=text, exact=True)


def shows(page, *rows):
    expect(page.locator(".sembind-list > div:not([class])")).to_have_text(list(rows))


def test_a_moved_attribute_is_sampled_saved_and_restored(page, server, tmp_path):
    widget(page, "SemBindKSampler", "seed", next(SEEDS))  # a cached node has no report
    word(page, "red").click()
    word(page, "cross").click()
    shows(page, "ring", "cross: red, blue")
    assert widget(page, "SemBindEdit", "edits") == "- ring: red\ncross: red"
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    outputs = server.result(queued.value.json()["prompt_id"]).values()
    assert any("cross: red blue" in output.get("text", [""])[0] for output in outputs)
    (image,) = (image for output in outputs for image in output.get("images", []))
    (tmp_path / "picture.png").write_bytes(server.get("/view", **image).content)
    (tmp_path / "saved.json").write_text(page.evaluate("JSON.stringify(app.graph.serialize())"))
    for name in ("saved.json", "picture.png"):
        browser.load(page, server)
        expect(page.locator(".sembind-editor")).to_have_count(0)
        page.locator("#comfy-file-input").set_input_files(tmp_path / name)
        shows(page, "ring", "cross: red, blue")


def test_keys_undo_typing_markup_and_stale_text(page, server):
    widget(page, "SemBindExtract", "text", "a cat chasing a dog")
    shows(page, "cat", "dog", "cat → chasing → dog")
    page.locator(".sembind-list").click()  # ComfyUI takes its undo snapshots on mouse-up
    word(page, "a").first.focus()
    for key in ("ArrowRight", "ArrowRight", "Enter", "r"):
        page.keyboard.press(key)
    shows(page, "cat", "dog", "dog → chasing → cat")
    page.keyboard.press("Control+z")
    shows(page, "cat", "dog", "cat → chasing → dog")
    word(page, "chasing").click()
    page.keyboard.press("Delete")
    shows(page, "cat", "dog")
    word(page, "chasing").click()
    page.get_by_role("button", name="Link", exact=True).click()
    word(page, "dog").click()
    word(page, "cat").click()
    shows(page, "cat", "dog", "dog → chasing → cat")
    page.locator(".sembind-tools").get_by_text("Undo").click()
    shows(page, "cat", "dog")

    widget(page, "SemBindEdit", "edits", f"cat > {MARKUP}")
    expect(page.locator(".sembind-status")).to_contain_text(f"line 1: `cat > {MARKUP}`")
    widget(page, "SemBindEdit", "edits", f'"{MARKUP} x"')
    widget(page, "SemBindExtract", "text", f"a {{red|red}} hat, {MARKUP}")
    expect(page.locator(".sembind-status")).to_contain_text("Press Refresh")
    with page.expect_response("**/api/prompt") as queued:
        page.locator(".sembind-tools").get_by_text("Refresh").click()
    ran = server.result(queued.value.json()["prompt_id"])
    kinds = {page.evaluate("(id) => app.graph.getNodeById(id).type", node) for node in ran}
    assert kinds - {"SemBindExtract"} == {"SemBindEdit"}  # nothing was sampled
    expect(page.locator(".sembind-prompt")).to_have_text(f"a red hat, {MARKUP}")
    expect(page.locator(".sembind-note")).to_contain_text(MARKUP)
    expect(page.locator(".sembind-status")).to_contain_text("stale")
    assert page.evaluate("[window.ran, document.querySelector('img[src=x]')]") == [None, None]


def test_a_report_reaches_its_node_through_a_stock_sampler_and_stays_true(page, server):
    stock = GRAPH["sample"] | {"type": "KSampler", "values": {"steps": 4, "seed": next(SEEDS)}}
    stock["links"] = stock["links"] | {"model": ["apply", 0]}
    apply = {"type": "SemBindRBind", "links": {"model": ["load", 0]}, "at": [100, 750]}
    page.evaluate(browser.BUILD, GRAPH | {"sample": stock, "apply": apply})
    shown = """(text) => app.graph.nodes.find((n) => n.type === "SemBindRBind")
      ?.widgets.find((w) => w.name === "sembind_display").element.lastChild.value.match(text)"""
    connect = """([from, to, name]) => {
      const [a, b] = [from, to].map((kind) => app.graph.nodes.find((n) => n.type === kind));
      a.connect(0, b, b.findInputSlot(name));
    }"""

    def run(expected):
        page.evaluate("app.queuePrompt(0)")
        page.wait_for_function(shown, arg=expected)

    run("^Guided 2 of 4 steps")
    tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
    page.evaluate(f"{tracker}.checkState()")
    widget(page, "KSampler", "cfg", 2.5)
    page.evaluate(f"{tracker}.checkState(), {tracker}.undo()")
    assert widget(page, "KSampler", "cfg") == 8
    page.wait_for_function(shown, arg="^Guided")
    # A second tab with the same nodes has no report, and the first keeps its own.
    page.evaluate("() => app.loadGraphData(app.graph.serialize(), true, true, 'other')")
    page.wait_for_function(shown, arg="^$")
    page.evaluate("app.extensionManager.command.execute('Workspace.PreviousOpenedWorkflow')")
    page.wait_for_function(shown, arg="^Guided")

    widget(page, "KSampler", "sampler_name", "dpm_fast")  # which is refused
    run("^$")
    page.keyboard.press("Escape")
    widget(page, "KSampler", "sampler_name", "euler")
    page.evaluate(connect, ["CLIPTextEncode", "KSampler", "positive"])
    run("^Not guided. The positive conditioning has no bindings")
    widget(page, "KSampler", "steps", 2000)
    run("^$")
    server.post("/interrupt", {})
    widget(page, "KSampler", "steps", 4)
    widget(page, "KSampler", "denoise", 0)  # the sampler returns before any run
    widget(page, "SemBindRBind", "strength", 0.5)
    run("^Not used")


def test_bind_prompt_shows_its_regions_also_inside_a_subgraph(page):
    workflow = json.loads(demo.WORKFLOW.read_bytes())
    page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    widget(page, "SemBindPrompt", "edits", f'"{MARKUP} {next(SEEDS)}"')
    page.evaluate(
        "app.graph.nodes.forEach((n) => n.type === 'KSampler' && (n.widgets[2].value = 2))"
    )

    def shows_regions():
        report = page.locator(".sembind-report:visible")
        expect(report.locator("textarea")).to_have_value(re.compile("Regions acted.*cat", re.S))
        expect(report.locator("img[src^='data:image/png']")).to_have_count(4)

    page.evaluate("app.queuePrompt(0)")
    shows_regions()
    page.evaluate("""async () => {
      const node = app.graph.nodes.find((n) => n.type === "SemBindPrompt");
      const { subgraph } = app.graph.convertToSubgraph(new Set([node]));
      await app.queuePrompt(0);
      app.canvas.setGraph(subgraph);
    }""")
    shows_regions()
    # The page logs this itself when a script makes a subgraph.
    page.errors[:] = [text for text in page.errors if "graph that was never set up" not in text]
    assert page.evaluate("[window.ran, document.querySelector('img[src=x]')]") == [None, None]


@pytest.fixture(scope="module", params=[False, True], ids=["classic", "nodes 2.0"])
def shared_page(request, chromium, server):
    for path in TEMPLATES:
        for node in json.loads(path.read_bytes())["nodes"]:
            for model in node["properties"].get("models", []):
                server.add_model(model["directory"], model["name"]).touch()
    with browser.opened(chromium, server, nodes_2=request.param) as opened:
        yield opened


@pytest.mark.parametrize(
    "path", [*TEMPLATES, *demo.WORKFLOW.parent.glob("*.json")], ids=lambda path: path.stem
)
def test_a_template_opens_and_passes_validation(shared_page, server, path):
    workflow, info = json.loads(path.read_bytes()), server.get("/object_info").json()
    kinds = {node["type"] for node in workflow["nodes"]}
    assert "Note" in kinds
    assert path not in TEMPLATES or path.with_suffix(".jpg").exists()
    if "TextGenerate" in kinds - info.keys():
        pytest.skip("this host has no TextGenerate")
    assert kinds - {"Note"} <= info.keys()
    shared_page.evaluate("(workflow) => app.loadGraphData(workflow)", workflow)
    prompt = shared_page.evaluate("async () => (await app.graphToPrompt()).output")
    server.post("/queue", {"delete": [server.queue(prompt)]})
    assert shared_page.errors == []
    if "TextGenerate" not in kinds:  # the demo's own reading of a workflow agrees with the page's

        def values(nodes):
            found = (
                [n["class_type"], *(v for v in n["inputs"].values() if not isinstance(v, list))]
                for n in nodes.values()
            )
            return sorted(json.dumps(sorted(map(str, row))) for row in found)

        assert values(load_prompt(path, info)) == values(prompt)
