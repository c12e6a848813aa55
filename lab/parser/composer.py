"""Marked prompts in endless supply: written ones with changes, and ones made by a grammar.

In `grammar/*.txt`, `[name]` starts a rule, with one choice a line; `[name ,]` starts a list parted
by commas. `{name}` expands a rule and `{a|b}` chooses on the spot. `{name@2}` expands for subject
2, whose number is then `#`. `{=name}` is the same each time for one subject, and differs between
subjects. A rule `name.f` serves subjects of kind f: m, f, a and t are man, woman, animal and thing.
"""

import random
import re
from collections import defaultdict
from pathlib import Path

from ...binding.extract.prompt import HAN
from . import marks
from .generated import word_lists

Rules = dict[str, list[str]]

_HERE = Path(__file__).parent
# Each form's share, and the kinds of subject that it draws from.
_FORMS = {
    "prose": (17, "mmmfffa"), "story": (17, "mmmfffa"), "alike": (8, "mffa"),
    "portrait": (7, "mffat"), "things": (14, "ttta"), "tags": (16, "mff"), "solo": (5, "mff"),
    "structured": (5, "mmffat"), "edit": (2, "mfat"), "empty": (2, "t"), "chinese": (9, "mmffat"),
    "plain": (2, "a"),
}  # fmt: skip
_SWAPPED = ("colour", "clothes", "pair", "role", "noun.m", "noun.f", "animal", "thing", "place")
_TWO_SENSED = frozenset(
    """light glass stand watch drink plant square top bow painting table desk wall floor rug sky sun
    moon water snow window camera character figure model cross rock grass field sand""".split()
)
_WRITTEN_SHARE = 0.45
_MIRRORED = {"left": "right", "right": "left", "Left": "Right", "Right": "Left", "L": "R", "R": "L"}
_MIRRORED |= {"\u5de6": "\u53f3", "\u53f3": "\u5de6"}
# The share of prompts, a pattern, the share of its matches, and what replaces them.
_SLIPS = (
    (0.06, r"\b(?:[Aa]n?|[Tt]he) ", 0.8, ""),
    (0.04, r",(?= )", 0.7, ""),
    (0.05, r"\.(?= )", 1, ","),
    (0.06, r"(?<=\.) ", 0.6, "\u00b6"),
    (0.03, r"(?<=[a-z]) (?=[a-z])", 0.08, "\u00b6"),
    (0.06, r"(?<=[a-z]{2})[a-z](?=[a-z])", 0.04, ""),
    (0.02, r"\bwith\b", 1, "w/"),
    (0.02, r"\band\b", 1, "&"),
    (0.05, r"(?<=, )[a-z ]+(?=,)", 0.3, r"(\g<0>:1.2)"),
)
_BRACES = re.compile(r"[{}|]")


def _grammar() -> Rules:
    rules: Rules = defaultdict(list)
    for file in sorted(_HERE.glob("grammar/*.txt")):
        for line in marks.read(file):
            if header := re.fullmatch(r"\[([\w. ]+?)( ,)?\]", line):
                names, is_list = header[1].split(), bool(header[2])
            else:
                for name in names:
                    rules[name] += line.split(", ") if is_list else [line]
    return word_lists() | rules


class Composer:
    def __init__(self, rng: random.Random) -> None:
        self._rng, self._rules = rng, _grammar()
        self._written = [p for file in sorted(_HERE.glob("marked/*.txt")) for p in marks.read(file)]
        english = [p for p in self._written if p.isascii() and not re.search("[{|#]", p)]
        later = (s for p in english for s in re.split(r"(?<=\.) (?![^<]*>)", p)[1:])
        personal = re.compile(r"[<>]|\b(?:they|them|their|both|he|she|his|her|it|its)\b", re.I)
        self._rules["aside"] += [s for s in later if s.endswith(".") and not personal.search(s)]
        stretches = (m[3] for p in english for m in marks.MARK.finditer(p) if not m[2])
        phrases = (s for s in stretches if re.match(r"an? [^*]*\*", s))
        self._rules["written"] = list(phrases)
        self._classes = {
            word: [w for w in self._rules[name] if w.isalpha() and w not in _TWO_SENSED]
            for name in reversed(_SWAPPED)
            for word in self._rules[name]
            if word not in _TWO_SENSED
        }

    def prompt(self) -> str:
        if self._chance(_WRITTEN_SHARE):
            text = self._varied(self._rng.choice(self._written))
        else:
            (form,) = self._rng.choices(list(_FORMS), [share for share, _ in _FORMS.values()])
            text = self._expand(form, _FORMS[form][1])
            if form in ("structured", "plain"):
                return text
        return self._roughened(text)

    def _expand(self, rule: str, kinds: str = "t") -> str:
        text = _Expansion(self._rng, self._rules, kinds).of(f"{{{rule}}}", 1)
        text = re.sub(r" +(?=[,.>])|(?<= ) +", "", text).strip()
        text = re.sub(r"mans\b", "men", text).replace("childs", "children")
        text = re.sub(r"\b([Aa]) (?=\*?[aeiou])", r"\1n ", text)
        text = re.sub(r"\^((?:<\d\w? |[ *^])*)(.)", lambda m: m[1] + m[2].upper(), text)
        return text.replace("^", "")

    def _varied(self, text: str) -> str:
        """Other colours, clothes and nouns, each changed wherever it stands."""
        share = self._rng.choice([0, 0.3, 0.6, 0.9])
        words = dict.fromkeys(re.findall(r"[a-z]+", text))
        known = (w for w in words if w in self._classes and self._chance(share))
        swaps = {w: self._rng.choice(self._classes[w]) for w in known}
        swaps = {old: new for old, new in swaps.items() if new not in words}
        if self._chance(0.5) and "to right" not in text:
            swaps |= _MIRRORED
        return re.sub(
            r"(?<![\da-z])[a-z]+|[A-Z][A-Za-z]*|[\u5de6\u53f3]",
            lambda m: swaps.get(m[0], m[0]),
            text,
        )

    def _roughened(self, text: str) -> str:
        """What people add, leave out and mistype."""
        if not HAN.search(text):
            if self._chance(0.12):
                text = f"{self._expand('opening')} {text}"
            if self._chance(0.15):
                text += (" " if text.endswith(".") else ", ") + self._expand("ending")
        for chance, pattern, share, new in _SLIPS:
            if self._chance(chance):
                text = self._sometimes(text, pattern, share, new)
        if self._chance(0.12):
            text = re.sub(r"\b[A-Z](?![A-Z])", lambda m: m[0].lower(), text)
        return text

    def _sometimes(self, text: str, pattern: str, share: float, new: str) -> str:
        return re.sub(pattern, lambda m: m.expand(new) if self._chance(share) else m[0], text)

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability


class _Expansion:
    """One prompt's choices."""

    def __init__(self, rng: random.Random, rules: Rules, kinds: str) -> None:
        self._rng, self._rules = rng, rules
        self._kinds = defaultdict[int, str](lambda: rng.choice(kinds))
        self._kept: dict[tuple[str, int], str] = {}
        self._last = 0  # the subject that was last spoken of

    def of(self, text: str, subject: int) -> str:
        out, depth, cuts, done = "", 0, [], 0
        for sign in _BRACES.finditer(text):
            depth += sign[0] == "{"
            if depth == 1:
                cuts.append(sign.start())
            depth -= sign[0] == "}"
            if cuts and not depth:
                choice = self._rng.randrange(len(cuts) - 1)
                inner = text[cuts[choice] + 1 : cuts[choice + 1]]
                out += text[done : cuts[0]]
                out += self.of(inner, subject) if len(cuts) > 2 else self._rule(inner, subject)
                cuts, done = [], sign.end()
        return (out + text[done:]).replace("#", str(subject))

    def _rule(self, call: str, subject: int) -> str:
        name, _, number = call.partition("@")
        subject = int(number or subject)
        if name.startswith("="):
            if (name, subject) not in self._kept:
                taken = {text for (other, _), text in self._kept.items() if other == name}
                tries = (self._rule(name[1:], subject) for _ in range(20))
                self._kept[name, subject] = next((t for t in tries if t not in taken), "one")
            kept = self._kept[name, subject]
            return kept.replace(" ", " *") if name == "=noun" else kept
        if name == "same":  # this subject is of the first one's kind
            self._kinds[subject] = self._kinds[1]
            return ""
        kind = self._kinds[subject]
        if name in ("ref", "poss"):  # a pronoun where only one subject fits it
            is_unique, roll = list(self._kinds.values()).count(kind) == 1, self._rng.random()
            if (is_unique or self._last == subject) and roll < 0.6:
                name += "_short"
            else:
                name += "_kind" if is_unique and roll < 0.72 else "_long"
        text = self.of(
            self._rng.choice(self._rules.get(f"{name}.{kind}") or self._rules[name]), subject
        )
        if name.startswith(("ref_", "poss_", "head")):
            self._last = subject
        return text
