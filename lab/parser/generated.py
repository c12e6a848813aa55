"""Generated prompts whose labels are known: sentences and tag lists, as people type them."""

import configparser
import random
from collections.abc import Callable
from pathlib import Path

from ...binding.spec import Span, Spec


def word_lists() -> dict[str, list[str]]:
    file = configparser.ConfigParser()
    file.read(Path(__file__).with_name("words.ini"), encoding="utf-8")
    return {name: entries.split(", ") for name, entries in file["words"].items()}


class Writer:
    """Writes one prompt, noting its spans on the way."""

    def __init__(self, rng: random.Random, words: dict[str, list[str]]) -> None:
        self._rng, self._words, self._text = rng, words, ""
        self._entities: set[Span] = set()
        self._attributes: set[tuple[Span, Span]] = set()
        self._relations: set[tuple[Span, Span, Span]] = set()

    def prompt(self) -> Spec:
        self._styles(0.25, after=",")
        forms: list[Callable[[], None]] = [
            self._scene,
            self._character,
            self._tags,
            self._statement,
            self._list,
            self._narration,
        ]
        self._rng.choices(forms, [5, 5, 5, 2, 3, 2])[0]()
        self._styles(0.35, before=",")
        entities, attributes = frozenset(self._entities), frozenset(self._attributes)
        return Spec(self._text, entities, attributes, frozenset(self._relations))

    def _scene(self) -> None:
        """a photo of a red cat sitting on a mat and a dog"""
        self._medium()
        subjects = [self._noun("thing", "animal", "person")]
        if self._chance(0.15):
            self._say("and")
            subjects.append(self._noun("thing", "animal", "person"))
        if self._chance(0.12):  # a table with a vase on it
            self._say("with")
            other = self._noun("thing", "animal")
            self._relate([other], self._say(self._place_words()), subjects[-1:])
            self._say("it")
            return
        self._sign()
        if self._chance(0.1):
            self._negation()
        for turn in range(self._rng.choice([1, 1, 1, 2])):
            verb = self._rng.choice(["is", "that is"] if turn == 0 else [",", "and", "while"])
            if self._chance(0.2):
                self._say(verb.replace("is", "are") if len(subjects) > 1 else verb)
            acts = turn == 0 and self._chance(0.4)
            words = self._say(
                self._pick("action", "action", "does") if acts else self._place_words(turn > 0)
            )
            objects = [
                self._noun("thing", "animal", "person")
                if acts or (turn == 0 and self._chance(0.6))
                else self._noun("place")
            ]
            if self._chance(0.1):
                self._say("and")
                objects.append(self._noun("thing", "animal"))
            self._relate(subjects, words, objects)
            self._sign()
        if self._chance(0.15):
            self._say(self._rng.choice(["and", ",", ", and", "."]))
            first = self._noun("thing", "animal", "person")
            self._relate([first], self._say(self._place_words()), [self._noun("thing", "place")])

    def _character(self) -> None:
        """a woman with red hair wearing a blue dress and boots, holding a sword"""
        self._medium()
        who: list[Span] = []
        for _ in range(self._rng.choice([1, 2, 2])):
            before, link = who, None
            if before and self._chance(0.6):  # what follows the second one is about the second one
                self._say("," if self._chance(0.3) else "")
                link = self._say(
                    self._pick("action", "does") if self._chance(0.3) else self._place_words()
                )
            elif before:
                self._say(self._rng.choice(["and", ",", "BREAK", ", and"]))
            who = [self._noun("person", "person", "animal")]
            if link:
                self._relate(before, link, who)
            parts = [
                ("with", "body"),
                (self._pick("wears"), "clothes"),
                (self._pick("action"), "thing"),
            ]
            for place, (words, kind) in enumerate(p for p in parts if self._chance(0.55)):
                if self._chance(0.08):
                    self._say(".")
                    who = [self._entity(self._rng.choice(["he", "she"]))]
                    said = {"with": "has", "in": "wears"}.get(words, f"is {words}").split(" ", 1)
                    self._say(" ".join(said[:-1]))
                    span = self._say(said[-1])
                else:
                    self._say("," if self._chance(0.4 if place else 0.15) else "")
                    span = self._say(words)
                things = [self._noun(kind)]
                for joint in self._rng.choice([[], [], ["and"], ["and"], [",", "and"]]):
                    self._say(joint)
                    things.append(
                        self._noun("pair", kind) if kind == "clothes" else self._noun(kind)
                    )
                self._relate(who, span, things)
            if self._chance(0.15):
                self._negation()
            if not link and self._chance(0.25):
                self._say("," if self._chance(0.5) else "")
                if self._chance(0.3):
                    self._attributes.add((who[0], self._say(self._pick("pose"))))
                else:
                    self._relate(
                        who, self._say(self._place_words(True)), [self._noun("place", "thing")]
                    )

    def _tags(self) -> None:
        """1girl, red hair, blue dress, holding umbrella"""
        kind = self._rng.choice(
            ["count", "count", "count", "crowd", "noun", "noun", "none", "none"]
        )
        who = []
        if kind != "none":
            who = [
                self._noun("person", "animal") if kind == "noun" else self._entity(self._pick(kind))
            ]
        for turn in range(
            self._rng.randint(1, 4) if self._chance(0.6) else self._rng.randint(5, 14)
        ):
            self._say("," if turn or who else "")
            roll = self._rng.random()
            if roll < 0.12:
                self._say(self._style())
            elif roll < 0.16:
                self._say(f"no {self._pick('absent', 'pair', 'clothes', 'plural')}")
            elif who and roll < 0.22:
                self._attributes.add((who[0], self._say(self._pick("pose"))))
            elif who and roll < 0.36:
                words, what = self._rng.choice(
                    [
                        ("holding", "thing"),
                        (self._pick("action"), "thing"),
                        ("wearing", "clothes"),
                        (self._place_words(True), "place"),
                        (self._place_words(), "thing"),
                    ]
                )
                self._relate(who, self._say(words), [self._noun(what, article=0.35)])
            elif roll < 0.38 and turn:
                who = [self._entity(self._pick("count"))]
            else:
                self._noun(
                    "body",
                    "body",
                    "clothes",
                    "clothes",
                    "pair",
                    "thing",
                    "place",
                    "plural",
                    article=0.03,
                    bare=0.15,
                )

    def _statement(self) -> None:
        """the apple is green and the plate is not pink"""
        for turn in range(self._rng.randint(1, 3)):
            self._say(self._rng.choice(["and", ",", ".", "while", "but", ", and"]) if turn else "")
            if self._chance(0.15):
                self._say("there is")
                first = self._noun("thing", "animal")
                self._relate(
                    [first], self._say(self._place_words()), [self._noun("thing", "place")]
                )
                continue
            self._say(self._rng.choice(["the", "the", "the", "a", "her", "his", "its"]))
            entity = self._entity(
                "it"
                if self._chance(0.05)
                else self._pick("thing", "animal", "clothes", "body", "plural")
            )
            self._say(
                self._rng.choice(
                    [
                        "is",
                        "is",
                        "is",
                        "are",
                        "was",
                        "that is",
                        "which is",
                        "is made of",
                        "is painted",
                        "looks",
                    ]
                )
            )
            if self._chance(0.12):
                self._say(f"not {self._look()}")
                continue
            self._attributes.add(
                (entity, self._say(self._pick("pose") if self._chance(0.12) else self._look()))
            )
            if self._chance(0.2):
                self._say("and")
                self._attributes.add((entity, self._say(self._look())))

    def _list(self) -> None:
        """a photo of two red cups, a cat and a wooden spoon"""
        self._medium()
        count = self._rng.choice([1, 1, 2, 2, 2, 2, 3, 3, 4])
        for turn in range(count):
            self._say(
                ""
                if not turn
                else self._rng.choice(["and", "and", ","])
                if turn == count - 1
                else self._rng.choice([",", ",", "and"])
            )
            entity = self._noun("thing", "thing", "animal", "person", "clothes", "pair", "plural")
            if self._chance(0.04):
                self._attributes.add((entity, self._say(self._pick("pose"))))
            elif self._chance(0.04):
                self._say("made of")
                self._attributes.add((entity, self._say(self._pick("material"))))
            elif self._chance(0.04):
                self._say(self._rng.choice(["on the left", "on the right", "in the background"]))
        if self._chance(0.12):
            self._negation()
        if self._chance(0.06):
            self._say(f"by {self._pick('artist')}")

    def _narration(self) -> None:
        """in this picture we can see a bus on a road and there are trees in the background"""
        for turn in range(self._rng.randint(1, 2)):
            self._say(self._rng.choice(["and", ",", ", and"]) if turn else "")
            self._say(self._pick("region") if self._chance(0.6) else "")
            self._say(self._pick("sees"))
            first = self._noun("thing", "animal", "person", "plural", "place", bare=0.6)
            if self._chance(0.5):
                words = self._say(self._place_words())
                self._relate([first], words, [self._noun("thing", "place", bare=0.6)])
            elif self._chance(0.5):
                self._say(self._pick("region"))

    def _noun(self, *kinds: str, article: float = 0.9, bare: float = 0.3) -> Span:
        kind = self._rng.choice(kinds)
        name = self._pick("seen") if kind == "thing" and self._chance(0.35) else self._pick(kind)
        if kind == "plural" or (kind in ("thing", "animal") and self._chance(0.08)):
            name += "" if name.endswith("s") or kind == "plural" else "s"
            self._say(
                self._rng.choice(
                    ["", "", "two", "three", "four", "2", "some", "many", "the", "a group of"]
                )
            )
        elif kind not in ("body", "pair") and self._chance(article):
            self._say(
                self._rng.choice(
                    ["a", "a", "a", "a", "an", "the", "one" if self._chance(0.2) else "a"]
                )
            )
        looks = []
        for turn in range(0 if self._chance(bare) else self._rng.choice([1, 1, 1, 1, 2, 2, 3])):
            self._say(self._rng.choice(["", "", "", "", "", "and", ","]) if turn else "")
            self._say("very" if self._chance(0.02) else "")
            looks.append(self._say(self._look()))
        entity = self._entity(name)
        self._attributes.update((entity, look) for look in looks)
        return entity

    def _look(self) -> str:
        if self._chance(0.08):
            return f"{self._pick('shade')} {self._pick('colour')}"
        return self._pick(
            "colour", "colour", "colour", "colour", "material", "look", "look", "seen_look"
        )

    def _place_words(self, plain: bool = False) -> str:
        if self._chance(0.4):
            return f"{self._pick('stance')} {self._pick('way')}"
        return (
            self._rng.choice(["in", "in", "on", "at", "near", "under"])
            if plain
            else self._pick("position")
        )

    def _medium(self) -> None:
        if self._chance(0.35):
            self._say(self._rng.choice(["a", "a", ""]))
            self._say(self._pick("manner") if self._chance(0.3) else "")
            self._say(f"{self._pick('medium')} of")

    def _sign(self) -> None:
        if self._chance(0.05):
            words = [
                "that says",
                "saying",
                "reading",
                "with the text",
                "with the words",
                "labeled",
                "that reads",
            ]
            self._say(f'{self._rng.choice(words)} "text"')

    def _negation(self) -> None:
        words = [
            "without",
            "without a",
            "with no",
            ", no",
            "and no",
            "but no",
            "not wearing a",
            ", not a",
            "without any",
            "not holding a",
        ]
        self._say(self._rng.choice(words))
        self._say(self._look() if self._chance(0.25) else "")
        self._say(self._pick("clothes", "pair", "thing", "plural", "body", "absent"))
        self._say(f"or {self._pick('clothes', 'pair', 'plural')}" if self._chance(0.15) else "")

    def _style(self) -> str:
        if self._chance(0.25):
            return f"{self._pick('manner', 'manner', 'colour', 'look')} {self._pick('aspect')}"
        return self._pick("artist") if self._chance(0.05) else self._pick("style")

    def _styles(self, chance: float, before: str = "", after: str = "") -> None:
        if self._chance(chance):
            for _ in range(self._rng.randint(1, 4)):
                self._say(f"{before} {self._style()} {after}".strip())

    def _relate(self, subjects: list[Span], words: Span, objects: list[Span]) -> None:
        self._relations.update((s, words, o) for s in subjects for o in objects)

    def _entity(self, name: str) -> Span:
        self._entities.add(span := self._say(name))
        return span

    def _say(self, text: str) -> Span:
        start = len(self._text)
        self._text += f"{text} " if text else ""
        return Span(start, start + len(text))

    def _pick(self, *lists: str) -> str:
        return self._rng.choice(self._words[self._rng.choice(lists)])

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability
