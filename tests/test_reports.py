"""The reports on the nodes, in Chromium against the real server."""

import json
import re

import browser
from editing import (
    GRAPH,
    PREVIOUS_TAB,
    SEEDS,
    TRACKER,
    is_whole_in_sight,
    owns,
    part,
    run,
    widget,
    write,
)
from playwright.sync_api import expect
from semantic_binding.lab import demo


def test_inspect_runs_alone_and_a_failure_shows_its_advice_on_the_node(page, server):
    links = {"model": ["load", 0], "conditioning": ["encode", 0], "latent": ["empty", 0]}
    nodes = {key: GRAPH[key] for key in ("extract", "edit", "encode", "load", "negative", "empty")}
    nodes |= {"inspect": {"type": "SemBindInspect", "links": links, "at": [600, 620]}}
    browser.build(page, nodes)
    for colour in ("red", "green"):
        write(page, f"a {colour} ring", "SemBindExtract")
        assert any("images" in output for output in run(page, server).values())
        expect(part(page, "result").last).to_have_value(re.compile(rf"\n +ring\n.*ring: {colour}$"))
    # Encode Bindings has no room for a report until it has one.
    nodes["encode"] = GRAPH["encode"] | {
        "links": GRAPH["encode"]["links"] | {"conditioning": ["negative", 0]}
    }
    browser.build(page, nodes)
    page.evaluate("app.queuePrompt(0)")
    expect(part(page, "error")).to_contain_text("conditioning")
    assert is_whole_in_sight(part(page, "error"))


def test_a_report_reaches_its_node_through_a_stock_sampler_and_stays_true(page, server):
    stock = GRAPH["sample"] | {"type": "KSampler", "values": {"steps": 4, "seed": next(SEEDS)}}
    stock["links"] = stock["links"] | {"model": ["apply", 0]}
    apply = {"type": "SemBindRBind", "links": {"model": ["load", 0]}, "at": [100, 650]}
    apply["links"]["settings"] = ["settings", 0]
    settings = {"type": "SemBindSettings", "at": [600, 650]}
    browser.build(page, GRAPH | {"sample": stock, "apply": apply, "settings": settings})
    shown = """(text) => {
      const node = app.graph.nodes.find((n) => n.type === "SemBindRBind");
      const root = node?.widgets.find((w) => w.name === "sembind_display").element;
      return (root?.firstChild.textContent + root?.querySelector("textarea").value).match(text);
    }"""
    connect = """([from, to, name]) => {
      const [a, b] = [from, to].map((kind) => app.graph.nodes.find((n) => n.type === kind));
      a.connect(0, b, b.findInputSlot(name));
    }"""

    def run(expected):
        page.evaluate("app.queuePrompt(0)")
        page.wait_for_function(shown, arg=expected)

    run(r"^Guided \d of 4 steps")
    page.evaluate(f"{TRACKER}.checkState()")
    widget(page, "KSampler", "cfg", 2.5)
    page.evaluate(f"{TRACKER}.checkState(), {TRACKER}.undo()")
    assert widget(page, "KSampler", "cfg") == 8
    page.wait_for_function(shown, arg="^Guided")
    # A second tab with the same nodes has no report, and the first keeps its own.
    browser.show(page, page.evaluate("app.graph.serialize()"))
    page.wait_for_timeout(500)  # the nodes look for their reports a few times a second
    page.wait_for_function(shown, arg="^$")
    page.evaluate(PREVIOUS_TAB)
    page.wait_for_function(shown, arg="^Guided")

    widget(page, "SemBindSettings", "layers", "input.99")  # which is refused in the stock sampler
    run("^(?!Guided).*input.99")
    page.keyboard.press("Escape")
    widget(page, "SemBindSettings", "layers", "")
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
    browser.show(page, json.loads(demo.WORKFLOW.read_bytes()))
    widget(page, "SemBindPrompt", "edits", f"# {next(SEEDS)}")
    page.evaluate(
        "app.graph.nodes.forEach((n) => n.type === 'KSampler' && (n.widgets[2].value = 2))"
    )

    def shows_regions():
        report = part(page, "report")
        expect(report.locator("textarea")).to_have_value(re.compile("Regions acted.*cat", re.S))
        expect(report.locator("img[src^='data:image/png']")).to_have_count(4)
        owns(page, "cat", "a cat wearing a red hat and a blue coat")

    page.evaluate("app.queuePrompt(0)")
    shows_regions()
    page.evaluate("""async () => {
      const node = app.graph.nodes.find((n) => n.type === "SemBindPrompt");
      const { subgraph } = app.graph.convertToSubgraph(new Set([node]));
      await app.queuePrompt(0);
      app.canvas.setGraph(subgraph);
    }""")
    shows_regions()
    page.evaluate("app.canvas.setGraph(app.graph)")
    # The page logs this itself when a script makes a subgraph.
    page.errors[:] = [text for text in page.errors if "graph that was never set up" not in text]
