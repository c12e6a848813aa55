"""The `stanza` extractor: noun phrases from constituency trees, the rest from dependencies."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..errors import BindingError
from ..spec import Span, Spec
from . import dependency
from .lexicon import is_style
from .prompt import Token, span_of


@cache
def load(folder: Path) -> Any:
    """Stanza's English pipeline. Its models are fetched into `folder` if they are not there."""
    try:
        import stanza
    except ImportError as error:
        raise BindingError(
            f"Stanza cannot be imported ({error}). Run `pip install stanza` with "
            "ComfyUI's Python, or choose the builtin extractor."
        ) from error

    def pipeline(download_method: Any) -> Any:
        with torch.random.fork_rng(devices=[]):  # the random numbers belong to the host
            return stanza.Pipeline(
                "en",
                dir=str(folder),
                processors="tokenize,pos,lemma,depparse,constituency",
                tokenize_pretokenized=True,
                download_method=download_method,
                device="cpu",
                logging_level="WARNING",
            )

    try:
        return pipeline(stanza.DownloadMethod.NONE)
    except FileNotFoundError:
        logging.warning("Downloading Stanza's English models into %s. This happens once.", folder)
    try:
        return pipeline(stanza.DownloadMethod.REUSE_RESOURCES)
    except Exception as error:  # Stanza fetches through several libraries, each with its own errors
        raise BindingError(
            f"Could not fetch Stanza's English models into {folder} ({type(error).__name__}). "
            "Check the connection, copy the models there, or choose the builtin extractor, "
            "which needs no download."
        ) from error


def read(prompt: str, sentences: list[list[Token]], folder: Path) -> Spec:
    if not sentences:
        return Spec(prompt)
    words = [[token.spelling(prompt) for token in sentence] for sentence in sentences]
    return from_document(prompt, sentences, load(folder)(words))


def from_document(prompt: str, sentences: list[list[Token]], document: Any) -> Spec:
    """`document` is Stanza's parse of `sentences`, word for word."""
    trees, phrases = [], set[Span]()
    for tokens, parsed in zip(sentences, document.sentences, strict=True):
        trees.append(dependency.tree(tokens, [(w.upos, w.head, w.deprel) for w in parsed.words]))
        for first, stop in _noun_phrases(parsed.constituency, 0):
            words = [token for token in tokens[first:stop] if token.span]
            if words and not is_style(words[-1].text):
                phrases.add(span_of(words))
    return replace(dependency.read(prompt, trees), phrases=frozenset(phrases))


def _noun_phrases(tree: Any, first: int) -> Iterator[tuple[int, int]]:
    """The token ranges of the NPs, at all levels, of a tree that starts at token `first`."""
    if tree.label == "NP" and tree.children:
        yield first, first + len(tree.leaf_labels())
    for child in tree.children:
        yield from _noun_phrases(child, first)
        first += len(child.leaf_labels())
