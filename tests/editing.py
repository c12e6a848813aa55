"""Workflows with the pack's nodes, and what a user does with them on the page."""

import itertools

import browser
from playwright.sync_api import expect

SEEDS = itertools.count()
MARKUP = "<img src=x onerror=window.ran=1>"
PAIR = "a woman in a red dress and a man in a blue suit, at dusk"
SAMPLER = {"model": ["load", 0], "positive": ["encode", 0], "negative": ["negative", 0]}
GRAPH = {
    "extract": {"type": "SemBindExtract", "values": {"text": "a red ring and a blue cross"}},
    "edit": {"type": "SemBindEdit", "links": {"spec": ["extract", 0]}},
    "encode": {"type": "SemBindEncode", "links": {"clip": ["load", 1], "spec": ["edit", 0]}},
    "load": {"type": "SemBindGroundLoader"},
    "negative": {"type": "CLIPTextEncode", "links": {"clip": ["load", 1]}},
    "empty": {"type": "EmptyLatentImage", "values": {"width": 256, "height": 256}},
    "sample": {
        "type": "SemBindKSampler",
        "links": SAMPLER | {"latent_image": ["empty", 0]},
        "values": {"steps": 4},
    },
    "decode": {"type": "VAEDecode", "links": {"samples": ["sample", 0], "vae": ["load", 2]}},
    "save": {"type": "SaveImage", "links": {"images": ["decode", 0]}},
}
for column, node in enumerate(GRAPH.values()):
    node["at"] = [100 + 500 * column, 200]
BOUND = {key: node for key, node in GRAPH.items() if key not in ("extract", "edit")} | {
    "encode": {"type": "SemBindPrompt", "at": [600, 200], "links": {"clip": ["load", 1]}},
    "sample": GRAPH["sample"] | {"type": "KSampler"},
}
PREVIOUS_TAB = "app.extensionManager.command.execute('Workspace.PreviousOpenedWorkflow')"
TRACKER = "app.extensionManager.workflow.activeWorkflow.changeTracker"


def widget(page, kind, name, *value):
    script = """([kind, name, ...value]) => {
      const node = app.graph.nodes.find((n) => n.type === kind);
      const found = node.widgets.find((w) => w.name === name);
      if (value.length) found.value = value[0];
      return found.value;
    }"""
    return page.evaluate(script, [kind, name, *value])


def part(page, name):
    return page.locator(f".sembind-{name}:visible")


def word(page, text):
    return part(page, "prompt").get_by_role("button", name=text, exact=True)


def press(page, name):
    part(page, "editor").locator("button:visible").get_by_text(name, exact=True).click()


def write(page, text, kind="SemBindPrompt"):
    widget(page, kind, "text", text)
    expect(part(page, "prompt")).to_have_text(text)


def bind(page, text, **more):
    browser.build(page, BOUND | more)
    write(page, text)


def shows(page, *rows):
    expect(page.locator(".sembind-list > div:not([class])")).to_have_text(list(rows))


def owns(page, subject, words):
    expect(part(page, "prompt").get_by_title(f"belongs to {subject}")).to_have_text(words.split())


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def point(locator, across=0.5, down=0.5):
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def stores(page, line):
    script = """(line) => app.graph.nodes.some((node) =>
      node.widgets?.some((w) => w.name === "edits" && new RegExp(line).test(w.value)))"""
    page.wait_for_function(script, arg=line)


def run(page, server):
    with page.expect_response("**/api/prompt") as queued:
        page.evaluate("app.queuePrompt(0)")
    return server.result(queued.value.json()["prompt_id"])


def is_whole_in_sight(locator):
    return locator.evaluate("""(target) => {
      const own = target.getBoundingClientRect();
      const frame = target.closest(".sembind-body, [data-sembind-display]").getBoundingClientRect();
      const isCut = target.scrollHeight > target.clientHeight + 1;
      return own.top >= frame.top - 1 && own.bottom <= frame.bottom + 1 && !isCut;
    }""")
