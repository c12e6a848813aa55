"""Model-made labels: spaCy's parse, as Universal Dependencies, through the pack's rules."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import spacy
import torch
from spacy.tokens import Doc, DocBin
from tqdm import tqdm

from ...binding.extract import dependency
from ...binding.extract.finish import without_style
from ...binding.extract.language import language_of
from ...binding.extract.mentions import merge_mentions
from ...binding.extract.prompt import sentences
from ...binding.spec import Spec
from ...binding.spec.words import WordIndex

_NAMES = {
    "dobj": "obj", "nsubjpass": "nsubj", "relcl": "acl", "poss": "nmod:poss", "prt": "compound",
    "nmod": "compound", "oprd": "xcomp", "acomp": "xcomp", "npadvmod": "compound", "attr": "nsubj",
}  # fmt: skip


def label(prompts: Iterable[str], model: str, cache: Path) -> Iterator[Spec]:
    """One spec per sentence. Parsing is slow, so the parses are kept in the `cache` folder."""
    split = [(p, s) for p in prompts if language_of(p) == "english" for s in sentences(p)]
    texts = [tuple(token.spelling(prompt) for token in s) for prompt, s in split]
    docs = _parse(texts, model, cache / f"{Path(model).name}.spacy")
    for (prompt, sentence), doc in zip(split, docs, strict=True):
        spans = [token.span for token in sentence if token.span]
        text = " " * spans[0].start + prompt[spans[0].start : spans[-1].end]  # same offsets
        spec = dependency.read(text, [dependency.tree(sentence, universal(doc))])
        index = WordIndex(prompt)
        yield merge_mentions(without_style(spec, index), index)


def _parse(texts: list[tuple[str, ...]], model: str, file: Path) -> list[Doc]:
    store = DocBin().from_disk(file) if file.exists() else DocBin()
    docs = {tuple(t.text for t in doc): doc for doc in store.get_docs(spacy.blank("en").vocab)}
    if missing := sorted(set(texts) - docs.keys(), key=len):
        nlp = spacy.load(model, disable=["ner", "lemmatizer"])
        torch.set_float32_matmul_precision("medium")  # bf16 where the processor has it
        for doc in nlp.pipe(
            (Doc(nlp.vocab, list(words)) for words in tqdm(missing)), batch_size=64
        ):
            store.add(doc)
        torch.set_float32_matmul_precision("highest")
        file.parent.mkdir(parents=True, exist_ok=True)
        store.to_disk(file)
        return _parse(texts, model, file)
    return [docs[words] for words in texts]


def universal(doc: Doc) -> list[tuple[str, int, str]]:
    """spaCy puts prepositions and "is" above content words; Universal Dependencies, below."""
    heads = [0 if token.head.i == token.i else token.head.i + 1 for token in doc]
    names = [token.dep_.lower() for token in doc]

    def under(at: int, *wanted: str) -> list[int]:
        return [i for i, head in enumerate(heads) if head == at + 1 and names[i] in wanted]

    def promote(word: int, over: int, name: str) -> None:
        heads[:] = [word + 1 if head == over + 1 else head for head in heads]
        heads[word], names[word] = heads[over], names[over]
        heads[over], names[over] = word + 1, name

    for token in reversed(doc):
        at = token.i
        inner = under(at, "pobj") or under(at, "nmod_", "obl")
        if inner and (
            token.pos_ == "ADP"
            or (
                (token.pos_ == "ADV" or token.lower_ in ("next", "left", "close"))
                and names[at] != "root"
            )
            or names[at] == "prep"
        ):
            if names[at] != "conj" and heads[at]:
                names[at] = "nmod_" if doc[heads[at] - 1].pos_ in ("NOUN", "PROPN") else "obl"
            promote(inner[0], at, "case")
    for token in doc:
        said = under(token.i, "acomp", "attr", "obl")
        if token.pos_ == "AUX" and said and not under(token.i, "expl"):
            promote(said[0], token.i, "cop")
    return [
        (token.pos_, head, _NAMES.get(name, name.rstrip("_")))
        for token, head, name in zip(doc, heads, names, strict=True)
    ]
