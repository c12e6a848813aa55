"""Reading an LLM's reply: finding its JSON, and listing what that says."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from ..errors import BindingError
from ..spec import MAX_ENTITIES, check_length

MAX_REPLY = 200_000
_MAX_JSON = 40_000  # characters parsed in all, last answer first
_THINKING = re.compile(r"</(?:think|thinking|thought|reasoning)>|<channel\|>", re.IGNORECASE)
_OPENING = re.compile(r"\{\s*[\"']?(?:objects|entities|relations)\b", re.IGNORECASE)
_QUOTES = str.maketrans("\u201c\u201d\t\u00a0", '""  ')


@dataclass(frozen=True)
class Answer:
    objects: list[tuple[str, list[str]]]  # name, attributes
    relations: list[list[str]]  # subject, words, object
    unread: int  # entries of some other shape


def answers(reply: str) -> list[Answer]:
    """Every answer in a reply, the last first. A model may repeat the examples or think aloud."""
    check_length(reply, "reply", MAX_REPLY)
    text = _THINKING.split(reply)[-1].translate(_QUOTES)
    found, budget = [], _MAX_JSON
    for start, stop in reversed([] if "<think>" in text else list(_blocks(text))):
        budget -= stop - start
        if budget < 0:
            break
        # YAML is JSON that forgives single quotes and trailing commas. This loader makes strings.
        with suppress(yaml.YAMLError, RecursionError):
            found.append(_answer(yaml.load(text[start:stop], yaml.BaseLoader)))
    if not found:
        unfinished = "<think>" in text or text.count("{") > text.count("}")
        advice = "raise the LLM's length limit" if unfinished else "try a larger model"
        raise BindingError(
            f'The reply holds no complete JSON object with "objects" in it (of at most '
            f"{_MAX_JSON:,} characters). Give the LLM the instruction from LLM Prompt, and "
            f"{advice}. The reply began: {reply.strip()[:80]!r}"
        )
    return found


def _blocks(text: str) -> Iterator[tuple[int, int]]:
    opened = []
    for brace in re.finditer("[{}]", text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif opened and _OPENING.match(text, start := opened.pop()):
            yield start, brace.end()


def _answer(data: Any) -> Answer:
    listed = _field(data, "objects", "entities")
    if isinstance(listed, dict) and not _field(listed, "name"):
        listed = [{"name": name, "attributes": looks} for name, looks in listed.items()]
    objects, relations, unread = [], [], 0
    for entry in _items(listed):
        name = entry if isinstance(entry, str) else _field(entry, "name", "object", "entity")
        looks = _items(_field(entry, "attributes"), values=True)
        unread += sum(not isinstance(part, str) for part in (name, *looks))
        if isinstance(name, str):
            texts = (part for look in looks if isinstance(look, str) for part in look.split(","))
            objects.append((name, [text.strip() for text in texts if text.strip()]))
    for entry in _items(_field(data, "relations")):
        if isinstance(entry, dict):
            words = _field(entry, "words", "relation", "predicate")
            entry = [_field(entry, "subject"), words, _field(entry, "object")]
        if isinstance(entry, list) and len(entry) == 3 and all(isinstance(p, str) for p in entry):
            relations.append(entry)
        else:
            unread += 1
    if max(len(objects), len(relations), sum(len(a) for _, a in objects) // 4) > MAX_ENTITIES:
        raise BindingError(f"The reply lists too much; the limit is {MAX_ENTITIES} objects.")
    return Answer(objects, relations, unread)


def _field(data: Any, *names: str) -> Any:
    pairs = data.items() if isinstance(data, dict) else ()
    return next((value for key, value in pairs if key.lower() in names), None)


def _items(value: Any, values: bool = False) -> list[Any]:
    if values and isinstance(value, dict):  # {"colour": "red"}
        return list(value.values())
    return value if isinstance(value, list) else [value] if value else []
