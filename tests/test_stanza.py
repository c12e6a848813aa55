"""Stanza's rules on real Stanza documents, and the spans of StructureDiffusion's Table 3.

The parses are model-labelled. Each word is `text/UPOS/head/relation`.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import requests
import stanza
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.extract import extract, treebank
from semantic_binding.binding.extract.finish import finish
from semantic_binding.binding.extract.owners import with_subjects
from semantic_binding.binding.extract.prompt import sentences
from semantic_binding.binding.spec import Spec, apply_edits, to_text
from semantic_binding.lab.parser import throwaway
from stanza.models.constituency.tree_reader import read_trees
from stanza.utils.conll import CoNLL

# Dependencies, constituents, bindings, the constituency spans and the scene-graph spans.
# docs/method.md explains where the spans differ from the paper's.
TABLE_3 = [
    (
        "A/DET/3/det white/ADJ/3/amod sheep/NOUN/0/root and/CCONJ/7/cc a/DET/7/det red/ADJ/7/amod "
        "car/NOUN/3/conj",
        "(NP (NP A white sheep) and (NP a red car))",
        "sheep: white\ncar: red",
        ["A white sheep", "a red car"],
        ["A white sheep", "a red car"],
    ),
    (
        "A/DET/3/det silver/ADJ/3/amod car/NOUN/0/root with/ADP/7/case a/DET/7/det "
        "black/ADJ/7/amod cat/NOUN/3/nmod sleeping/VERB/7/acl on/ADP/10/case top/NOUN/8/obl "
        "of/ADP/12/case it/PRON/10/nmod",
        "(S (NP (NP A silver car) (PP with (NP a black cat))) "
        "(VP sleeping (PP on (NP (NP top) (PP of (NP it))))))",
        "car: silver\ncat: black\ncar > with > cat\ncat > sleeping on top of > car",
        ["A silver car", "A silver car with a black cat", "a black cat", "top of it"],
        [
            "A silver car",
            "A silver car with a black cat",
            "A silver car with a black cat sleeping on top of",
            "a black cat",
        ],
    ),
    (
        "A/DET/2/det horse/NOUN/0/root running/VERB/2/acl in/ADP/7/case a/DET/7/det "
        "white/ADJ/7/amod field/NOUN/3/obl next/ADP/14/case to/ADP/8/fixed a/DET/14/det "
        "black/ADJ/14/amod and/CCONJ/13/cc green/ADJ/11/conj pole/NOUN/7/nmod",
        "(S (NP A horse) (VP running (PP in (NP (NP a white field) "
        "(ADJP next (PP to (NP a black and green pole)))))))",
        "horse\nfield: white\npole: black, green\nhorse > running in > field\n"
        "field > next to > pole",
        [
            "A horse",
            "a white field",
            "a white field next to a black and green pole",
            "a black and green pole",
        ],
        [
            "A horse",
            "A horse running in a white field",
            "a white field",
            "a white field next to a black and green pole",
            "a black and green pole",
        ],
    ),
    (
        "Rice/NOUN/0/root with/ADP/4/case red/ADJ/4/amod sauce/NOUN/1/nmod with/ADP/6/case "
        "eggs/NOUN/4/nmod over/ADP/9/case the/DET/9/det top/NOUN/6/nmod and/CCONJ/12/cc "
        "orange/NOUN/12/compound slices/NOUN/1/conj "
        "on/ADP/15/case the/DET/15/det side/NOUN/12/nmod",
        "(NP (NP Rice) (PP with (NP red sauce)) (PP with (NP eggs)) "
        "(PP over (NP (NP the top and orange slices) (PP on (NP the side)))))",
        "Rice\nsauce: red\neggs\nslices: orange\n"
        'Rice > with@"Rice with" > sauce\nsauce > with@"sauce with" > eggs',
        [
            "red sauce",
            "the top and orange slices",
            "the top and orange slices on the side",
            "the side",
        ],
        ["Rice with red sauce", "red sauce", "red sauce with eggs", "orange slices"],
    ),
    (
        "A/DET/3/det pink/ADJ/3/amod scooter/NOUN/0/root with/ADP/7/case a/DET/7/det "
        "black/ADJ/7/amod seat/NOUN/3/nmod next/ADP/12/case to/ADP/8/fixed a/DET/12/det "
        "blue/ADJ/12/amod car/NOUN/7/nmod",
        "(NP (NP A pink scooter) (PP with (NP a black seat)) (ADVP next (PP to (NP a blue car))))",
        "scooter: pink\nseat: black\ncar: blue\nscooter > with > seat\nseat > next to > car",
        ["A pink scooter", "a black seat", "a blue car"],
        [
            "A pink scooter",
            "A pink scooter with a black seat",
            "a black seat",
            "a black seat next to a blue car",
            "a blue car",
        ],
    ),
]


def words_of(dependencies):
    return [word.split("/") for word in dependencies.split()]


def treebank_forms(dependencies, constituents=None):
    """One sentence as CoNLL-U and as a bracketed tree."""
    words = words_of(dependencies)
    lines = [
        f"{i}\t{text}\t{text}\t{upos}\t{upos}\t_\t{head}\t{relation}\t_\t_"
        for i, (text, upos, head, relation) in enumerate(words, 1)
    ]
    parts = (constituents or f"(S {' '.join(w[0] for w in words)})").replace(")", " )").split()
    tags = (word[1] for word in words)
    tagged = " ".join(part if part[0] in "()" else f"({next(tags)} {part})" for part in parts)
    return "\n".join(lines) + "\n\n", f"(ROOT {tagged})"


def read(prompt, dependencies, constituents=None):
    rows, tree = treebank_forms(dependencies, constituents)
    document = CoNLL.conll2doc(input_str=rows)
    (document.sentences[0].constituency,) = read_trees(tree)
    return finish(treebank.from_document(prompt, sentences(prompt), document))


def bindings(spec):
    return to_text(replace(spec, phrases=frozenset(), subjects=()))


@pytest.mark.parametrize(("dependencies", "tree", "graph", "by_tree", "by_graph"), TABLE_3)
def test_table_3(dependencies, tree, graph, by_tree, by_graph):
    prompt = " ".join(word[0] for word in words_of(dependencies))
    spec = read(prompt, dependencies, tree)
    assert bindings(spec) == graph
    assert [spec.text(phrase) for phrase in sorted(spec.phrases)] == by_tree
    spec = finish(apply_edits(Spec(prompt), graph))
    assert [spec.text(phrase) for phrase in sorted(spec.phrases)] == by_graph


@pytest.mark.parametrize(
    ("prompt", "dependencies", "expected"),
    [
        (
            "the (apple:1.2) <lora:x:1> is green",
            "the/DET/2/det apple/NOUN/4/nsubj is/AUX/4/cop green/ADJ/0/root",
            "apple: green",
        ),
        (
            "a bald man without a hat",
            "a/DET/3/det bald/ADJ/3/amod man/NOUN/0/root without/ADP/6/case "
            "a/DET/6/det hat/NOUN/3/nmod",
            "man: bald",
        ),
        (
            "a photo of a cat left of a dog",
            "a/DET/2/det photo/NOUN/0/root of/ADP/5/case a/DET/5/det cat/NOUN/2/nmod "
            "left/ADJ/5/amod of/ADP/9/case a/DET/9/det dog/NOUN/6/obl",
            "cat\ndog\ncat > left of > dog",
        ),
        (
            "a cat to the right of a dog",
            "a/DET/2/det cat/NOUN/0/root to/ADP/5/case the/DET/5/det right/NOUN/2/nmod "
            "of/ADP/8/case a/DET/8/det dog/NOUN/5/nmod",
            "cat\ndog\ncat > to the right of > dog",
        ),
        (
            "1girl, red_hair, holding umbrella, best quality",
            "1girl/NOUN/0/root ,/PUNCT/4/punct red/ADJ/4/amod hair/NOUN/1/appos ,/PUNCT/6/punct "
            "holding/VERB/4/acl umbrella/NOUN/6/obj ,/PUNCT/10/punct best/ADJ/10/amod "
            "quality/NOUN/7/conj",
            "1girl\nhair: red\numbrella\n1girl > holding > umbrella",
        ),
    ],
)
def test_rules(prompt, dependencies, expected):
    assert bindings(read(prompt, dependencies)) == expected


def test_owners_follow_from_relations():
    prompt = "a cat on the left wearing a red hat and two dogs in a forest"
    spec = read(
        prompt,
        "a/DET/2/det cat/NOUN/0/root on/ADP/5/case the/DET/5/det left/NOUN/2/nmod "
        "wearing/VERB/2/acl a/DET/9/det red/ADJ/9/amod hat/NOUN/6/obj and/CCONJ/12/cc "
        "two/NUM/12/nummod dogs/NOUN/2/conj in/ADP/15/case a/DET/15/det forest/NOUN/12/nmod",
    )
    assert [
        ([*map(spec.text, s.words)], [*map(spec.text, s.parts)], s.place, s.count)
        for s in with_subjects(spec, {}).subjects
    ] == [
        (["a cat on the left wearing a red hat"], ["hat"], "left", 1),
        (["two dogs"], [], None, 2),
    ]


@pytest.mark.slow
def test_a_real_pipeline_with_throwaway_models(tmp_path):
    """The models learn the sentences above by heart, so the pipeline must give their parses."""
    rows, trees = zip(*(treebank_forms(*entry[:2]) for entry in TABLE_3), strict=True)
    for file, texts in (("dep/all.conllu", rows), ("const/all.ptb", trees)):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text("".join(texts * 10), encoding="utf-8")
    throwaway.train(tmp_path, tmp_path / "models", steps=150)
    spec = extract("A white sheep and a (red:1.2) car <lora:x:1>", tmp_path / "models")
    assert isinstance(treebank.load(tmp_path / "models"), stanza.Pipeline)
    assert [(spec.text(e), spec.text(a)) for e, a in sorted(spec.attributes)] == [
        ("sheep", "white"),
        ("car", "red"),
    ]
    phrases = ["A white sheep", "a (red:1.2) car"]
    assert [spec.text(phrase) for phrase in sorted(spec.phrases)] == phrases
    assert [spec.text(*subject.words) for subject in spec.subjects] == phrases


def test_with_no_network_the_error_names_the_folder_and_builtin(tmp_path, monkeypatch, caplog):
    def offline(*_, **__):
        raise requests.ConnectionError

    monkeypatch.setattr(stanza.resources.common, "download_file", offline)
    with pytest.raises(BindingError, match=rf"{tmp_path} \(ConnectionError\).*builtin"):
        extract("a red cube", tmp_path)
    assert f"Downloading Stanza's English models into {tmp_path}" in caplog.text


def test_the_official_models():
    folder = Path(os.environ["COMFYUI_DIR"], "models", "stanza")
    if not (folder / "en" / "constituency").is_dir():
        pytest.skip("Stanza's English models are not in the host's models/stanza")
    spec = extract("a white sheep and a (red:1.2) car", folder)
    assert bindings(spec) == "sheep: white\ncar: red"
    assert [spec.text(subject.noun) for subject in spec.subjects] == ["sheep", "car"]
