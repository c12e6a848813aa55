"""ComfyUI's own page, in Chromium, against the real server."""

import itertools
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)
_TABS = itertools.count()
BLANK = {"nodes": [], "links": [], "last_node_id": 0, "last_link_id": 0, "version": 0.4}
_BUILD = """(nodes) => {
  const made = {};
  for (const [key, {type, at, size, title, values, properties}] of Object.entries(nodes)) {
    const node = (made[key] = LiteGraph.createNode(type));
    node.pos = at;
    app.graph.add(node);
    if (size) node.setSize([size[0], Math.max(size[1], node.computeSize()[1])]);
    if (title) node.title = title;
    Object.assign(node.properties, properties);
    for (const [name, value] of Object.entries(values ?? {}))
      node.widgets.find((widget) => widget.name === name).value = value;
  }
  for (const [key, {links}] of Object.entries(nodes))
    for (const [name, [source, slot]] of Object.entries(links ?? {}))
      if (!made[source].connect(slot, made[key], made[key].findInputSlot(name)))
        throw Error(`cannot connect ${key}.${name}`);
  app.canvas.ds.offset = [0, 0];
  app.canvas.ds.scale = 1;
  app.canvas.setDirty(true, true);
}"""


@contextmanager
def chromium():
    path = shutil.which("chromium")
    if path is None:
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    # Other sites are cut off here. Playwright's routes would send each request through Python.
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def opened(browser, server, nodes_2=False, palette="dark", size=(1600, 950)):
    """A page, with the errors that it logs after starting in `page.errors`."""
    settings = {
        "Comfy.TutorialCompleted": True,
        "Comfy.VueNodes.Enabled": nodes_2,
        "Comfy.ColorPalette": palette,
        "LiteGraph.Canvas.MaximumFps": 10,
        "Comfy.Minimap.Visible": False,
        "Comfy.Workflow.Persist": False,
        "Comfy.Workflow.ShowMissingModelsWarning": False,
        "Comfy.VersionCompatibility.DisableWarnings": True,
        "Comfy.Notification.ShowVersionUpdates": False,
    }
    server.post("/settings", settings)
    with browser.new_context(viewport={"width": size[0], "height": size[1]}) as context:
        context.add_init_script("localStorage.setItem('vueNodesBannerDismissed', 'true')")
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.errors = []
        load(page, server)
        page.on("pageerror", lambda error: page.errors.append(str(error)))

        def log(message):  # the page's own calls to other sites are cut off
            cut_off = ("Failed to load resource", "Content Security Policy")
            if message.type == "error" and not any(text in message.text for text in cut_off):
                page.errors.append(message.text)

        page.on("console", log)
        yield page


def load(page, server):
    """What the page logs while it starts is its own affair."""
    known = len(page.errors)
    page.goto(server.url)
    page.wait_for_function("window.app?.extensionManager && !app.extensionManager.spinner")
    show(page, BLANK)
    del page.errors[known:]


def show(page, workflow):
    """Opens a workflow in a tab of its own."""
    page.evaluate(
        "([graph, name]) => app.loadGraphData(graph, true, true, name)",
        [workflow, f"tab {next(_TABS)}"],
    )


def build(page, nodes):
    show(page, BLANK)
    page.evaluate(_BUILD, nodes)


@pytest.fixture(scope="module", params=["classic", "nodes 2.0"])
def shared_page(request, server):
    """Starting a page is slow, so a module's tests share one for each renderer."""
    nodes_2 = request.param != "classic"
    with chromium() as running, opened(running, server, nodes_2) as page:
        build(page, {"any": {"type": "PreviewImage", "at": [200, 200]}})
        expect(page.locator("[data-node-id]").first).to_have_count(int(nodes_2))
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.keyboard.press("Escape")  # closes a dialog that a failed run has left
    shared_page.errors.clear()
    yield shared_page
    assert not shared_page.errors, shared_page.errors[0]
