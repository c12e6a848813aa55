"""What words alone say of whether two mentions are one subject: its sex, and its name."""

from dataclasses import dataclass, field

from .lexicon import FEMALE, MALE, stem

_SEXES = {
    **dict.fromkeys(MALE | {"he", "his", "himself", "\u4ed6"}, "male"),
    **dict.fromkeys(FEMALE | {"she", "her", "herself", "\u5979"}, "female"),
    **dict.fromkeys(["it", "its", "\u5b83"], "neuter"),
}
_SIGNS = dict.fromkeys("beard bearded moustache mustache goatee stubble".split(), "male")
_OPENING = 8  # words of a mention in which a pronoun is likely its own
# How much likelier, or less likely, a link is than the network finds it.
_SAME_NAME, _SAME_SEX, _OTHER_SEX = 8.0, 4.0, 0.01


@dataclass
class Clues:
    names: set[str] = field(default_factory=set)
    sex: str | None = None

    @classmethod
    def of(cls, words: list[str], names: list[str]) -> "Clues":
        """From a mention's words, and those of them that name its subject."""
        pronouns = [w for w in words[:_OPENING] if w not in MALE and w not in FEMALE]
        said = [_SEXES.get(w) for w in (*names, *pronouns)] + [_SIGNS.get(w) for w in words]
        sex = next(filter(None, said), None)
        return cls({stem(name) for name in names} - {"one", "other"}, sex)

    def add(self, other: "Clues") -> None:
        self.names |= other.names
        self.sex = self.sex or other.sex

    def odds(self, earlier: "Clues") -> float:
        if not self.names.isdisjoint(earlier.names):
            return _SAME_NAME
        if self.sex and earlier.sex:
            return _SAME_SEX if self.sex == earlier.sex else _OTHER_SEX
        return 1.0
