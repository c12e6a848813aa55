"""Reading an LLM's reply: finding its JSON, and listing what that says."""

import re
from dataclasses import dataclass, field
from typing import Any

from ..errors import BindingError
from ..spec import MAX_ENTITIES, check_length
from .pasted import plain

MAX_REPLY = 200_000
_MAX_JSON = 40_000  # characters parsed in all, last answer first
_THINKING = re.compile(r"</(?:think|thinking|thought|reasoning)>|<channel\|>", re.IGNORECASE)

# The keys that models write in place of those they were asked for.
_OBJECTS = ("objects", "entities", "subjects", "characters", "items", "things")
_SCENERY = ("scenery", "scene", "background", "setting")
_RELATIONS = ("relations", "relationships", "relation", "links", "interactions")
_NAME = ("name", "object", "entity", "noun", "subject", "label", "type")
_PARTS = ("parts", "clothes", "clothing", "wearing", "wears", "holding", "holds", "accessories")
_PLACE = ("place", "position", "location")
_IGNORED = ("id", "count", "number", "quantity")
_TRIPLE = (
    ("subject", "source", "from", "head"),
    ("words", "relation", "relationship", "predicate", "verb", "action", "type"),
    ("object", "target", "to", "tail"),
)
# Where an answer may start: a model may repeat the examples, or correct itself.
_START = re.compile(
    rf"```|^Prompt:|(?=\{{\s*[\"']?(?:{'|'.join(_OBJECTS)})[\"']?\s*:)",
    re.IGNORECASE | re.MULTILINE,
)
_JSON = re.compile(r"\{\s*(?:[\"'/#]|\w+\s*:)|\[\s*[{\"']")


@dataclass(eq=False)
class Thing:
    name: str
    looks: list[str]
    owner: "Thing | None" = None
    place: str = ""
    is_scenery: bool = False


@dataclass
class Answer:
    things: list[Thing] = field(default_factory=list)
    relations: list[list[str]] = field(default_factory=list)  # subject, words, object
    notes: list[str] = field(default_factory=list)

    def skip(self, part: Any) -> None:
        self.notes.append(f"This part of the reply was not understood: {str(part)[:80]}")


def answers(reply: str) -> list[Answer]:
    """Every answer in a reply, the last first."""
    check_length(reply, "reply", MAX_REPLY)
    text = plain(_THINKING.split(reply)[-1])
    found, budget = [], _MAX_JSON
    for part in [] if "<think>" in text else reversed(_START.split(text)):
        if start := _JSON.search(part):
            budget -= len(part) - start.start() + 100
            if budget < 0:
                break
            found.append(_answer(part[start.start() :]))
    found = [answer for answer in found if answer.things or answer.relations]
    if not found:
        unfinished = "<think>" in text or text.count("{") > text.count("}")
        advice = "raise the LLM's length limit" if unfinished else "try a larger model"
        raise BindingError(
            f'The reply holds no JSON list of "objects" (of at most {_MAX_JSON:,} characters). '
            f"Give the LLM the instruction from LLM Prompt, and {advice}. The reply began: "
            f"{reply.strip()[:80]!r}"
        )
    return found


def _mended(source: str) -> Any:
    try:
        import json_repair
    except ImportError as error:
        raise BindingError(
            "Reading a reply needs the package json-repair. Install this pack's requirements.txt "
            "with ComfyUI's Python, and restart ComfyUI."
        ) from error
    try:
        return json_repair.loads(source)
    except (ValueError, RecursionError):  # nested too deeply
        return None


def _answer(source: str) -> Answer:
    answer = Answer()
    end = max(source.rfind("]"), source.rfind("}")) + 1
    is_cut_off = source.count("[") > source.count("]") or not end
    if is_cut_off:
        answer.notes.append("The reply is cut off. Raise the LLM's length limit.")
    _read(_mended(source if is_cut_off else source[:end]), answer)
    looks = sum(len(thing.looks) for thing in answer.things)
    if max(len(answer.things), len(answer.relations), looks // 4) > MAX_ENTITIES:
        raise BindingError(f"The reply lists too much; the limit is {MAX_ENTITIES} objects.")
    return answer


def _read(data: Any, answer: Answer) -> None:
    """The lists of an answer, or the entries of a bare list."""
    for entry in _items(data):
        if isinstance(entry, list) and not _triple(entry):
            _read(entry, answer)
        elif triple := _triple(entry):
            answer.relations.append(triple)
        elif isinstance(entry, dict) and not _field(entry, _NAME):
            for key, value in entry.items():
                _read_list(key, value, answer)
        else:
            _read_things(entry, answer)


def _read_list(key: str, value: Any, answer: Answer) -> None:
    if key.lower() in _RELATIONS:
        for entry in [value] if _triple(value) else _items(value):
            if triple := _triple(entry):
                answer.relations.append(triple)
            else:
                answer.skip(entry)
    elif key.lower() in _OBJECTS + _SCENERY:
        _read_things(value, answer, is_scenery=key.lower() in _SCENERY)
    elif isinstance(value, dict) and _field(value, _OBJECTS):  # {"answer": {"objects": ...}}
        _read(value, answer)
    elif value:
        answer.skip({key: value})


def _read_things(
    value: Any, answer: Answer, owner: Thing | None = None, is_scenery: bool = False
) -> None:
    if isinstance(value, dict) and not _field(value, _NAME):  # {"ball": ["red"]}
        value = [{"name": name, "attributes": looks} for name, looks in value.items()]
    for entry in _items(value):
        fields = entry if isinstance(entry, dict) else {"name": entry}
        name = _field(fields, _NAME)
        if not isinstance(name, str):
            answer.skip(entry)
            continue
        answer.things.append(thing := Thing(name, [], owner, is_scenery=is_scenery))
        for key, said in fields.items():
            if key.lower() in _PARTS:
                _read_things(said, answer, owner or thing)
            elif key.lower() in _RELATIONS + _SCENERY:
                _read_list(key, said, answer)
            elif key.lower() in _PLACE:
                thing.place = str(said).lower()
            elif said is not name and key.lower() not in _IGNORED:
                thing.looks += _texts(said)


def _triple(entry: Any) -> list[str] | None:
    if isinstance(entry, dict):
        entry = [_field(entry, names) for names in _TRIPLE]
    fits = isinstance(entry, list) and len(entry) == 3 and all(isinstance(p, str) for p in entry)
    return entry if fits and all(entry) else None


def _texts(value: Any) -> list[str]:
    """Every text in a value, however it is nested: "red, small", or {"colour": ["red"]}."""
    if isinstance(value, str):
        return [text.strip() for text in value.split(",") if text.strip()]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for item in inner for text in _texts(item)]


def _field(data: dict[str, Any], names: tuple[str, ...]) -> Any:
    lowered = {key.lower(): value for key, value in data.items()}
    return next((lowered[name] for name in names if name in lowered), None)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
