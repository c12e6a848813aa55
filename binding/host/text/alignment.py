"""Aligning a tokenizer's pieces with the prompt. The host gives no character offsets.

Both sides are reduced to their letters, digits, symbols and colons. The pieces then spell the
prompt, less the markup that the host consumed and the characters that it has no token for.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby

from ...errors import BindingError
from ...spec.words import fold

Pieces = list[tuple[int, str]]  # position, vocabulary entry
Spelling = list[tuple[str, list[int]]]  # character, the positions that it is made of

# A byte-level vocabulary writes printable bytes as they are, and the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(b): b for b in _PRINTABLE} | {
    chr(0x100 + i): b for i, b in enumerate(b for b in range(0x100) if b not in _PRINTABLE)
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_WEIGHT = r":\s*[-+\d._eE]+\s*(?=\))"
_NAME = rf"(?:(?!{_WEIGHT})(?:\\[()]|[^\s()<\[]))*"
# A weight, or an embedding's name, is either spelt out whole by the pieces or absent whole.
# Hosts differ on whether the name ends at a bracket.
_UNIT = re.compile(
    rf"(?P<markup>{_WEIGHT}|embedding(?!{_WEIGHT}):\s*{_NAME}(?P<tail>(?:[<\[]{_NAME})+)?)|.",
    re.DOTALL,
)


def byte_text(pieces: Pieces) -> Spelling:
    """Byte-level pieces as characters. One character may take several tokens."""
    return _decoded((at, _BYTES[c]) for at, piece in pieces for c in piece.removesuffix("</w>"))


def _decoded(utf8: Iterable[tuple[int, int]]) -> Spelling:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    spelling: Spelling = []
    pending: list[int] = []
    for position, byte in utf8:
        pending.append(position)
        if text := decoder.decode(bytes([byte])):
            spelling += [(character, pending) for character in _reduce(text)]
            pending = []
    return spelling


def sentencepiece_text(pieces: Pieces) -> Spelling:
    """SentencePiece pieces as characters. A bare space is a piece of the word that follows."""
    spelling: Spelling = []
    space: list[int] = []
    for is_bytes, group in groupby(pieces, lambda piece: bool(_BYTE.fullmatch(piece[1]))):
        if is_bytes:  # Gemma's, for a character that it has no piece for
            spelling += _decoded((at, int(piece[1:-1], 16)) for at, piece in group)
            space = []
            continue
        for position, piece in group:
            text = "" if piece == "<unk>" else _reduce(piece.removeprefix("\u2581"))
            spelling += [(character, [*space, position]) for character in text]
            space = [position] if piece == "\u2581" else []
    return spelling


def align_in_template(prompt: str, spelling: Spelling, head: str) -> Iterator[tuple[int, int]]:
    """As `align`, for a tokenizer that puts the prompt into a template after `head`."""
    spelt = "".join(c for c, _ in spelling)
    is_bare = spelt == _reduce(prompt)  # the prompt brought its own template
    if not is_bare and not spelt.startswith(head):
        raise _mismatch(spelt)
    return align(prompt, spelling if is_bare else spelling[len(head) :], has_tail=True)


def align(prompt: str, spelling: Spelling, has_tail: bool = False) -> Iterator[tuple[int, int]]:
    """Pairs of a character's index in the prompt and a position that holds it."""
    spelt = "".join(character for character, _ in spelling)
    cursor = at = 0
    while unit := _UNIT.match(prompt, cursor):
        stop = unit.end()
        if unit["markup"] and not spelt.startswith(_reduce(unit[0]), at):
            tail = unit["tail"]
            cursor = unit.start("tail") if tail and spelt.startswith(_reduce(tail), at) else stop
            continue
        for index in range(cursor, stop):
            text = _reduce(prompt[index])
            if spelt.startswith(text, at):
                for _, positions in spelling[at : at + len(text)]:
                    yield from ((index, position) for position in positions)
                at += len(text)
            elif has_tail and len(spelt) - at >= len(text):  # nothing is lost but by a cut
                raise _mismatch(spelt[at:])
        cursor = stop
    if at < len(spelt) and not has_tail:
        raise _mismatch(spelt[at:])


def _mismatch(spelt: str) -> BindingError:
    return BindingError(
        f'Semantic Binding cannot match the tokens "{spelt[:20]}" to the prompt. '
        "Remove any unusual markup there, or the node that changes this CLIP's tokenizer."
    )


def _reduce(text: str) -> str:
    kinds = ("L", "M", "N", "So")
    return "".join(c for c in fold(text) if c == ":" or unicodedata.category(c).startswith(kinds))
