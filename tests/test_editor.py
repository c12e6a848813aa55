"""The editor, and the search for the nodes, in Chromium against the real server."""

import re

import browser
import pytest
from editing import (
    BOUND,
    GRAPH,
    MARKUP,
    PAIR,
    PREVIOUS_TAB,
    SEEDS,
    TRACKER,
    bind,
    drag,
    is_whole_in_sight,
    owns,
    part,
    point,
    press,
    run,
    shows,
    stores,
    widget,
    word,
    write,
)
from playwright.sync_api import expect


def test_words_go_to_a_subject_a_new_one_or_the_scene_as_the_user_types(page):
    bind(page, "a woman")
    page.locator("textarea:visible:not([readonly])").first.fill(PAIR)
    owns(page, "man", "a man in a blue suit")
    colour = "(word) => getComputedStyle(word).backgroundColor"
    red, woman, man, dusk = (
        word(page, w).evaluate(colour) for w in ("red", "woman", "man", "dusk")
    )
    assert red == woman
    assert len({woman, man, dusk}) == 3
    drag(page, point(word(page, "red")), point(word(page, "dress")))
    press(page, "2. man")
    owns(page, "man", "red dress a man in a blue suit")
    word(page, "blue").click()
    press(page, "Scene")
    owns(page, "man", "red dress a man in a suit")
    write(page, "赤い帽子の猫、青い服の犬")
    press(page, "Forget")
    expect(part(page, "notes")).not_to_contain_text("Skipped")
    word(page, "青").dblclick()
    page.keyboard.press("n")
    owns(page, "青", "青 い 服 の 犬")


def test_the_canvas_has_the_pictures_shape_and_its_boxes_can_be_dragged(page):
    bind(page, PAIR, empty=GRAPH["empty"] | {"values": {"width": 512, "height": 256}})
    canvas, boxes = part(page, "canvas"), part(page, "box")
    expect(canvas).to_have_css("aspect-ratio", "2 / 1")
    assert point(boxes.nth(0))[0] < point(boxes.nth(1))[0]
    press(page, "2. man")
    part(page, "options").get_by_label("Place").select_option("left")
    expect(boxes.nth(1)).to_have_css("left", "0px")
    drag(page, point(canvas, 0.6, 0.2), point(canvas, 0.9, 0.7))
    stores(page, r"dusk\n  \[box\] man: (59|6[01]), (19|2[01]), (89|9[01]), (69|7[01])$")
    press(page, "2. man")
    drag(page, point(boxes.nth(1), 0.3, 0.3), point(canvas, -0.5, 1.5))
    stores(page, r"man: 0, \d+, (2[89]|3[012]), 100$")
    drag(page, point(boxes.nth(1).locator("div")), point(canvas, 1.2, 1.2))
    stores(page, r"man: 0, \d+, 100, 100$")
    boxes.nth(1).press("Delete")
    stores(page, "^$")


@pytest.mark.parametrize(
    ("prompt", "clicks", "changed", "rows"),
    [
        (
            "a man with a hat, black, and a horse",
            ["black", "hat"],
            "a man with a white hat and a black horse",
            ["man", "hat: white", "horse: black"],
        ),
        (
            "a woman with a dog in a red coat",
            ["red", "dog"],
            "a woman with a dog in a blue coat next to a red car",
            ["woman", "dog", "coat: blue", "car: red"],
        ),
        (
            "a bear in a forest",
            ["forest"],
            "a bear next to a green forest ranger",
            ["bear", re.compile("ranger: green")],
        ),
    ],
    ids=["hat", "coat", "forest"],
)
def test_a_correction_that_no_longer_fits_is_skipped_and_named(page, prompt, clicks, changed, rows):
    bind(page, prompt)
    press(page, "Details")
    for text in clicks:
        word(page, text).click()
    if len(clicks) == 1:
        press(page, "Remove")
    stores(page, rf"\n  .*{clicks[0]}")
    write(page, changed)
    expect(part(page, "note")).to_contain_text(["Skipped the correction"])
    assert is_whole_in_sight(part(page, "notes"))
    expect(page.locator(".sembind-list > div:not([class])").filter(has_not_text="→")).to_have_text(
        rows
    )


def test_corrections_that_fit_are_kept_and_doubtful_lines_are_named(page):
    bind(page, "a woman with a dog in a red coat")
    press(page, "Details")
    word(page, "red").click()
    word(page, "dog").click()
    stores(page, "dog: red")
    write(page, "a woman with a dog in a red coat and a red hat")
    expect(part(page, "list")).to_contain_text("womandog: redcoathat: red")
    widget(page, "SemBindPrompt", "edits", "car: red")
    write(page, "a green car and a red truck")
    expect(part(page, "note")).to_contain_text("Check line 1")
    widget(page, "SemBindPrompt", "edits", "\u2013 teapot\uff1a purple\uff0ctall")
    write(page, "a tall purple teapot")
    shows(page, "teapot")
    press(page, "Details")
    widget(page, "SemBindPrompt", "edits", "")
    write(page, "1girl, red hair, smile BREAK 1boy, blue hair, smile")
    word(page, "smile").first.click()
    press(page, "2. 1boy")
    stores(page, "smile")
    write(page, "1girl, smile, hat, red hair BREAK 1boy, blue hair, scarf, smile")
    owns(page, "1girl", "1girl hat red hair")
    expect(part(page, "note")).to_have_count(0)


def test_a_moved_attribute_is_sampled_saved_and_restored(page, server, tmp_path):
    browser.build(page, GRAPH)
    widget(page, "SemBindKSampler", "seed", next(SEEDS))  # a cached node has no report
    press(page, "Details")
    word(page, "red").click()
    word(page, "cross").click()
    shows(page, "ring", "cross: red, blue")
    outputs = run(page, server).values()
    assert any("cross: red blue" in output.get("text", [""])[0] for output in outputs)
    (image,) = (image for output in outputs for image in output.get("images", []))
    (tmp_path / "picture.png").write_bytes(server.get("/view", **image).content)
    (tmp_path / "saved.json").write_text(page.evaluate("JSON.stringify(app.graph.serialize())"))
    reading = part(page, "result").first
    expect(reading).to_have_value(re.compile("^ring: red"))
    write(page, "a green ring", "SemBindExtract")
    expect(reading).to_have_value(re.compile("^The text has changed"))
    for name in ("saved.json", "picture.png"):
        browser.show(page, browser.BLANK)
        expect(part(page, "editor")).to_have_count(0)
        page.locator("#comfy-file-input").set_input_files(tmp_path / name)
        owns(page, "cross", "red a blue cross")


def undo_on_a_busy_page(page):
    """ComfyUI undoes in the frame after Ctrl+Z. If the key is up by then, it first takes any
    change for a new step, and undoes only that."""
    page.keyboard.down("Control")
    resume = page.evaluate_handle("""async () => {
      await new Promise(requestAnimationFrame);
      const [own, held] = [requestAnimationFrame, []];
      requestAnimationFrame = (job) => held.push(job);
      return () => ((requestAnimationFrame = own), held.forEach((job) => own(job)));
    }""")
    page.keyboard.press("z")
    page.keyboard.up("Control")
    resume.evaluate("(resume) => resume()")


def test_relations_sharing_keys_and_undo(page):
    bind(page, "a red cat chasing a dog. The dog is small")
    press(page, "Details")
    shows(page, "cat: red", "dog: small", "cat → chasing → dog")
    word(page, "a").first.focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "Enter", "r"):
        page.keyboard.press(key)
    shows(page, "cat: red", "dog: small", "dog → chasing → cat")
    word(page, "chasing").click()
    press(page, "Link")
    word(page, "cat").click()
    word(page, "dog").first.click()
    links = ["cat → chasing → dog", "dog → chasing → cat"]
    shows(page, "cat: red", "dog: small", *links)
    word(page, "red").click()
    press(page, "Share")
    word(page, "dog").last.click()
    shows(page, "cat: red", "dog: small", "dog: red", *links)
    areas = page.locator("textarea:visible")
    before = areas.count()
    press(page, "Text")
    expect(areas).to_have_count(before + 1)
    (text,) = (area for area in areas.all() if area.input_value().startswith("[for]"))
    text.fill(f"{widget(page, 'SemBindPrompt', 'edits')}\ncat: small")
    shows(page, "cat: red, small", "dog: small", "dog: red", *links)
    press(page, "Undo")
    shows(page, "cat: red, small", "dog: small", *links)
    part(page, "list").get_by_title('Remove "chasing" from dog and cat').click()
    shows(page, "cat: red, small", "dog: small", links[0])
    word(page, "a").first.focus()
    undo_on_a_busy_page(page)
    stores(page, "dog.* > chasing > cat[^]*cat: small$")


@pytest.mark.parametrize(
    "how", ["Give the selected words to", 'Remove "red"', "Give all its words to the scene"]
)
def test_undo_and_redo_by_key_take_the_click_and_leave_the_typed_prompt(page, how):
    bind(page, "a woman")
    page.locator("textarea:visible:not([readonly])").first.fill(PAIR)
    owns(page, "man", "a man in a blue suit")
    if how.startswith("Remove"):
        press(page, "Details")
    elif how.endswith("scene"):
        press(page, "2. man")
    else:
        word(page, "red").click()
    part(page, "editor").get_by_title(how).last.click()
    stores(page, "man|red")
    edits = widget(page, "SemBindPrompt", "edits")
    # The browser's own undo works on the last text that was typed, wherever the focus is.
    page.evaluate("() => { window.typed = []; onbeforeinput = (e) => typed.push(e.inputType) }")
    undo_on_a_busy_page(page)
    assert page.evaluate("typed") == []
    stores(page, "^$")
    assert widget(page, "SemBindPrompt", "text") == PAIR
    owns(page, "man", "a man in a blue suit")
    word(page, "dusk").focus()
    # The keys stay down: released before its next frame, ComfyUI forgets what it could redo.
    for key in ("Control", "y"):
        page.keyboard.down(key)
    stores(page, "man|red")
    for key in ("y", "Control"):
        page.keyboard.up(key)
    assert widget(page, "SemBindPrompt", "edits") == edits


def test_the_undo_button_keeps_the_keys_when_it_has_nothing_left_to_undo(page):
    bind(page, PAIR)
    word(page, "red").click()
    press(page, "2. man")
    stores(page, "red")
    press(page, "Undo")
    expect(part(page, "editor").get_by_title("Take back the last click")).to_be_disabled()
    expect(part(page, "prompt").locator(":focus")).to_have_count(1)


def test_a_slow_reply_keeps_the_selection_and_the_next_click(page):
    bind(page, PAIR)
    held = []
    page.route("**/semantic_binding/edit", lambda route: held.append(route), times=1)
    word(page, "red").click()
    with page.expect_request("**/semantic_binding/edit"):
        press(page, "2. man")
    word(page, "dusk").click()
    press(page, "2. man")
    word(page, "suit").click()
    held[0].continue_()
    owns(page, "man", "red a man in a blue suit dusk")
    expect(word(page, "suit")).to_have_attribute("aria-pressed", "true")


def test_a_long_prompt_scrolls_by_wheel_and_keys_and_its_error_stays_in_sight(page):
    bind(page, f"{PAIR}, {'soft light, ' * 60}end")
    body = part(page, "body")
    body.hover()
    page.mouse.wheel(0, 60)
    expect(body).not_to_have_js_property("scrollTop", 0)
    assert page.evaluate("app.canvas.ds.scale") == 1
    word(page, "dusk").focus()
    for key in ("End", "ArrowUp", "ArrowUp", "ArrowUp", "Home", *["ArrowDown"] * 9):
        page.keyboard.press(key)
        assert is_whole_in_sight(page.locator(":focus"))
    assert page.locator(":focus").text_content() in ("soft", "light")
    widget(page, "SemBindPrompt", "edits", f"cat > {MARKUP}")
    expect(part(page, "error")).to_contain_text(f"line 1: `cat > {MARKUP}`")
    assert is_whole_in_sight(part(page, "error"))
    widget(page, "SemBindPrompt", "edits", f'"{MARKUP} x"')
    write(page, f"a hat, {MARKUP}")
    expect(part(page, "note").last).to_contain_text(MARKUP)
    assert page.evaluate("[window.ran, document.querySelector('img[src=x]')]") == [None, None]


def test_wildcards_and_linked_prompts_outlast_undo_and_a_tab_switch(page, server):
    browser.build(page, BOUND)
    widget(page, "SemBindPrompt", "text", "a {red|red} hat")
    expect(part(page, "prompt")).to_have_text("a red hat")
    expect(part(page, "hint")).to_contain_text("wildcards")
    joined = {
        "type": "StringConcatenate",
        "at": [100, 800],
        "values": {"string_a": "a red ", "string_b": f"ring {next(SEEDS)}"},
    }
    linked = GRAPH["extract"] | {"links": {"text": ["joined", 0]}}
    browser.build(page, GRAPH | {"joined": joined, "extract": linked})
    expect(part(page, "note")).to_contain_text("Press Refresh")
    with page.expect_response("**/api/prompt") as queued:
        press(page, "Refresh")
    ran = server.result(queued.value.json()["prompt_id"])
    kinds = {page.evaluate("(id) => app.graph.getNodeById(id).type", node) for node in ran}
    assert kinds - {"SemBindExtract"} == {"SemBindEdit"}  # nothing was sampled
    expect(part(page, "prompt")).to_contain_text("a red ring")
    part(page, "prompt").evaluate("(old) => old.replaceChildren()")  # undo makes the node anew
    page.evaluate(f"{TRACKER}.checkState(), app.graph.nodes.at(-1).pos = [9, 900]")
    page.evaluate(f"{TRACKER}.checkState(), {TRACKER}.undo()")
    expect(part(page, "prompt")).to_contain_text("a red ring")
    browser.show(page, browser.BLANK)
    expect(part(page, "prompt")).to_have_count(0)
    page.evaluate(PREVIOUS_TAB)
    expect(part(page, "prompt")).to_contain_text("a red ring")


def test_bind_prompt_shows_a_linked_prompt_as_typed_or_after_a_run(page, server):
    linked = BOUND["encode"] | {"links": {"clip": ["load", 1], "text": ["text", 0]}}
    typed = {"type": "PrimitiveStringMultiline", "at": [100, 200], "values": {"value": PAIR}}
    browser.build(page, BOUND | {"encode": linked, "text": typed})
    owns(page, "man", "a man in a blue suit")
    joined = typed | {"type": "StringConcatenate", "values": {"string_a": PAIR}}
    browser.build(page, BOUND | {"encode": linked, "text": joined})
    expect(part(page, "note")).to_contain_text("Run the workflow")
    run(page, server)
    word(page, "dusk").click()
    press(page, "2. man")
    owns(page, "man", "a man in a blue suit dusk")


def test_search_finds_the_nodes_by_the_words_that_people_try(page, server):
    if "search_aliases" not in server.get("/object_info/KSampler").json()["KSampler"]:
        pytest.skip("this host's page searches only the names of nodes")
    browser.show(page, browser.BLANK)
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    box = page.get_by_role("dialog").get_by_role("combobox").first
    tried = dict.fromkeys(
        ["semantic binding", "attribute", "color", "regional", "attention couple"], "Bind Prompt"
    )
    for words, name in (tried | {"heatmap": "Inspect Bindings"}).items():
        box.fill("zzzz")
        expect(page.get_by_role("option")).to_have_count(0)
        box.fill(words)
        expect(page.get_by_role("option").filter(has_text=name).first).to_be_attached()
