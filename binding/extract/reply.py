"""Reading an LLM's reply: finding its JSON, and listing what that says."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from ..errors import BindingError
from ..spec import MAX_ENTITIES, check_length

MAX_REPLY = 200_000
_MAX_JSON = 40_000  # characters parsed in all, last answer first
_THINKING = re.compile(r"</(?:think|thinking|thought|reasoning)>|<channel\|>", re.IGNORECASE)
_KEY = re.compile(
    r"([{,])\s*[\"']?(objects|entities|relations)[\"']?\s*:\s*(?=[\[{])", re.IGNORECASE
)
_QUOTES = str.maketrans("\u201c\u201d\t\u00a0", '""  ')


@dataclass(frozen=True)
class Answer:
    objects: list[tuple[str, list[str]]]  # name, attributes
    relations: list[list[str]]  # subject, words, object
    unread: int  # entries that are cut off, or of some other shape


def answers(reply: str) -> list[Answer]:
    """Every answer in a reply, the last first. A model may repeat the examples or think aloud."""
    check_length(reply, "reply", MAX_REPLY)
    text = _THINKING.split(reply)[-1].translate(_QUOTES)
    groups = [] if "<think>" in text else _groups(text)
    found = [_answer(group) for group in groups if group.get("objects") is not None]
    if not found:
        unfinished = "<think>" in text or text.count("{") > text.count("}")
        advice = "raise the LLM's length limit" if unfinished else "try a larger model"
        raise BindingError(
            f'The reply holds no complete JSON list of "objects" (of at most '
            f"{_MAX_JSON:,} characters). Give the LLM the instruction from LLM Prompt, and "
            f"{advice}. The reply began: {reply.strip()[:80]!r}"
        )
    return found


def _groups(text: str) -> list[dict[str, Any]]:
    """Each answer's lists, last answer first. A list that cannot be read is None.

    Lists are read one by one, because small models often misplace the braces round them.
    """
    opened, closing = [], {}
    for bracket in re.finditer(r"[\[\]{}]", text):
        if bracket[0] in "[{":
            opened.append(bracket.start())
        elif opened:
            closing[opened.pop()] = bracket.end()
    starts: list[dict[str, int]] = [{}]
    for key in _KEY.finditer(text):
        name = "relations" if key[2].lower() == "relations" else "objects"
        if name in starts[-1] or (key[1], name) == ("{", "objects"):
            starts.append({})
        starts[-1][name] = key.end()
    groups, budget = [], _MAX_JSON
    for group in reversed(starts):
        texts = {name: text[start : closing.get(start, start)] for name, start in group.items()}
        budget -= sum(map(len, texts.values()))
        if budget < 0:
            break
        groups.append({name: _parse(source) for name, source in texts.items()})
    return groups


def _parse(source: str) -> Any:
    """YAML is JSON that forgives single quotes and trailing commas. This loader makes strings."""
    try:
        return yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None


def _answer(data: dict[str, Any]) -> Answer:
    listed = data["objects"]
    if isinstance(listed, dict) and not _field(listed, "name"):
        listed = [{"name": name, "attributes": looks} for name, looks in listed.items()]
    objects, relations, unread = [], [], int(data.get("relations", ()) is None)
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
