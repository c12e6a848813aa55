"""The manual's example prompts are read as it says, and its links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from semantic_binding.binding.extract import extract
from semantic_binding.binding.spec import find_words

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("js/docs/*.md")])
PROMPTS = (ROOT / "docs" / "prompts.md").read_text(encoding="utf-8")
SCENE = "the scene"


def cells(table):
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]


def quoted(cell):
    return re.findall(r"`(.+?)`", cell)


EXAMPLES = [
    (prompt, {name: quoted(words) for name, words in cells(table)})
    for prompt, table in re.findall(r"```text\n([^`]+)\n```\n\n((?:\|.*\n)+)", PROMPTS)
]
MISREADINGS = [
    (*quoted(prompt), *quoted(words), owner)
    for table in re.findall(r"\| You write .*\n(?:\|.*\n)+", PROMPTS)
    for prompt, words, owner in cells(table)
]


def label(spec, number, subject):
    """As the page writes it: "2. woman (left)"."""
    remarks = [subject.place, subject.count > 1 and f"count {subject.count}"]
    return f"{number}. {spec.text(subject.noun)}" + "".join(f" ({r})" for r in remarks if r)


def owners(spec, phrase, names):
    """Who has the words of a phrase. `names` has one for each subject."""
    (found,) = re.finditer(re.escape(phrase), spec.prompt)
    owned = [(name, span) for name, s in zip(names, spec.subjects, strict=True) for span in s.words]
    starts = [found.start() + start for start, _ in find_words(phrase)]
    return {next((name for name, (a, b) in owned if a <= at < b), SCENE) for at in starts}


def check(prompt, claims):
    spec = extract(prompt)
    names = [label(spec, *numbered) for numbered in enumerate(spec.subjects, 1)]
    assert names == [name for name in claims if name != SCENE]
    for name, phrases in claims.items():
        assert phrases
        assert {p: owners(spec, p, names) for p in phrases} == {p: {name} for p in phrases}


def test_no_example_escapes_these_tests():
    assert len(EXAMPLES) == PROMPTS.count("```") / 2 > 0
    assert len(MISREADINGS) == PROMPTS.count("\n| `") > 0


@pytest.mark.parametrize(("prompt", "claims"), EXAMPLES, ids=[p[:30] for p, _ in EXAMPLES])
def test_an_example_is_read_as_the_page_says(prompt, claims):
    check(prompt, claims)


def test_the_json_example_is_read_alike_once_comfyui_has_removed_its_brackets():
    ((prompt, claims),) = (example for example in EXAMPLES if example[0].startswith("{"))
    check(re.sub("[{}]", "", prompt), claims)


@pytest.mark.parametrize(("prompt", "words", "owner"), MISREADINGS)
def test_a_misreading_and_its_remedy_are_as_the_page_says(prompt, words, owner):
    """If the reader has learnt better, take the misreading off the page."""
    spec = extract(prompt)
    assert owners(spec, words, [spec.text(s.noun) for s in spec.subjects]) == {owner}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_a_file_and_its_heading(page):
    for link in map(urlsplit, re.findall(r"\]\(([^)]+)\)", prose(page))):
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()
