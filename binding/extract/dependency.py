"""Entities, attributes and relations from a Universal Dependencies parse."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from ..spec import Span, Spec
from .lexicon import ABSTRACT, AMOUNTS, COUNTS, LOOKS, MEDIA, PLACES, PRONOUNS, is_style
from .prompt import Token, span_of

_NOUNS = ("NOUN", "PROPN")
_NEGATIONS = ("no", "not", "without", "never", "non")
_QUOTING = ("says", "saying", "say", "reads")
_EMPTY_VERBS = ("is", "are", "was", "were", "be", "being", "been", "made", *_QUOTING)
_NOT_LOOKS = COUNTS | {"such", "other", "same", "own", "various", "different"}


@dataclass(eq=False)
class Node:
    at: int  # in the sentence
    token: Token
    upos: str
    relation: str  # without its subtype, but for nmod:poss
    head: "Node | None" = None
    children: list["Node"] = field(default_factory=list)

    def find(self, *relations: str) -> list["Node"]:
        return [child for child in self.children if child.relation in relations]

    @property
    def text(self) -> str:
        return self.token.text


def tree(sentence: list[Token], parse: list[tuple[str, int, str]]) -> list[Node]:
    """Nodes from each token's part of speech, head (from 1; 0 for a root) and relation."""
    nodes = [
        Node(at, token, upos, relation if relation == "nmod:poss" else relation.split(":")[0])
        for at, (token, (upos, _, relation)) in enumerate(zip(sentence, parse, strict=True))
    ]
    for node, (_, head, _) in zip(nodes, parse, strict=True):
        if head:
            node.head = nodes[head - 1]
            node.head.children.append(node)
    return nodes


def read(prompt: str, trees: list[list[Node]]) -> Spec:
    readings = [_Reading(nodes) for nodes in trees]
    return Spec(
        prompt,
        frozenset(span for reading in readings for span in reading.entities.values()),
        frozenset(pair for reading in readings for pair in reading.attributes()),
        frozenset(triple for reading in readings for triple in reading.relations()),
    )


class _Reading:
    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self.entities = {n: span for n in nodes if _is_thing(n) and (span := self._name(n))}

    def attributes(self) -> Iterator[tuple[Span, Span]]:
        for node in self._nodes:
            if node in self.entities or _is_negated(node) or node.text in _NOT_LOOKS:
                continue
            first = _first_conjunct(node)
            if first.relation in ("amod", "compound") and first.head and _describes(first):
                owners = [] if node.find("obl") else [self._named_by(first.head)]
            elif _is_predicate(node):
                owners = self._subjects(node)
            else:
                continue
            span = self._span(self._modified(node), node)
            for owner in owners:
                entity = self.entities.get(owner)
                if span and entity and not entity.overlaps(span):
                    yield entity, span

    def relations(self) -> Iterator[tuple[Span, Span, Span]]:
        for node in self._nodes:
            subjects, first, last, objects = self._link(node)
            span = self._span(first, last) if first and last else None
            for subject, other in product(subjects, objects):
                if (
                    span
                    and subject in self.entities
                    and other in self.entities
                    and subject is not other
                ):
                    yield self.entities[subject], span, self.entities[other]

    def _link(self, node: Node) -> tuple[list[Node], Node | None, Node | None, list[Node]]:
        """The subjects, first word, last word and objects of the relation that ends in `node`."""
        head, marker = node.head, next(iter(node.find("case")), None)
        role = _first_conjunct(node) if marker else node  # on a bed and under a lamp
        first = marker
        if node.relation == "nmod:poss" and head:
            return [node], marker, marker, [head]
        if node.find("cop") or head is None:  # the cat is on the mat
            subjects = self._subjects(node)
        elif role.relation not in ("obj", "obl", "nmod") or not role.head or _is_place(role.head):
            return [], None, None, []
        elif role.head.upos in _NOUNS:
            subjects = [role.head] if role.head in self.entities else self._bearers(role.head)
        else:
            subjects = [] if _is_negated(role.head) else self._subjects(role.head)
            if role.head.text not in _EMPTY_VERBS and role.head.at < node.at:
                first = role.head
        last = (
            self._last_marker(node) or max([first, *first.find("compound")], key=lambda n: n.at)
            if first
            else None
        )
        if _is_place(node) and (inner := node.find("nmod")):  # on top of
            first, node, last = first or node, inner[0], self._last_marker(inner[0])
        between = self._nodes[first.at : last.at + 1] if first and last else []
        if any(n in self.entities or n.text == "," for n in between):
            first = marker
        return subjects, first, last, self._things(node)

    def _subjects(self, node: Node) -> list[Node]:
        """Who does, or is, what a predicate says."""
        if found := node.find("nsubj"):
            if found[0].text in ("that", "which", "who") and node.head:
                return self._things(node.head)
            return self._things(found[0])
        if node.head is None:  # a tag such as "holding an umbrella" is about the main subject
            return [n for n in self.entities if n.at < node.at][:1]
        head = node.head
        while self._follows_comma(node) and head.head and head.relation in ("conj", "appos"):
            head = head.head
        return self._bearers(head)

    def _follows_comma(self, node: Node) -> bool:
        """Whether a comma lies between a word and its head."""
        return any(n.text == "," for n in self._nodes[node.head.at if node.head else 0 : node.at])

    def _named_by(self, noun: Node) -> Node:
        """The last noun of a name: "statue", for "cat" in "a gold cat statue"."""
        inside = noun not in self.entities and noun.relation == "compound" and not _describes(noun)
        return self._named_by(noun.head) if inside and noun.head else noun

    def _bearers(self, node: Node) -> list[Node]:
        """The entities that a modifier of `node` is about."""
        if node.find("cop") or (node.upos not in _NOUNS and node not in self.entities):
            return self._subjects(node)
        return [node] if node in self.entities else self._things(node)

    def _things(self, node: Node) -> list[Node]:
        """The entities that a noun stands for: its conjuncts too, and what "a pair of" holds."""
        inner = (
            node.find("nmod") if node.text in AMOUNTS | MEDIA and node not in self.entities else []
        )
        others = [n for n in node.find("conj") if not n.find("case", "cop", "nsubj")]
        others = [n for n in others if not self._follows_comma(n) or _ends_in_and(n)]
        found = [thing for other in (*inner[:1], *others) for thing in self._things(other)]
        return [node, *found] if node in self.entities else found

    def _name(self, node: Node) -> Span | None:
        first, last = node, max([node, *node.find("flat")], key=lambda n: n.at)
        while first.at:
            before = self._nodes[first.at - 1]
            if before.relation != "compound" or _describes(before) or not before.token.span:
                break
            if is_style(before.text):
                break
            first = before
        return self._span(first, last)

    def _modified(self, node: Node) -> Node:
        """Where an attribute starts: "light" in "light blue"."""
        first = node
        while first.at and (before := self._nodes[first.at - 1]).token.text != ",":
            joined = "-" in (before.text, first.text)
            if not joined and not (before.head is node and before.relation in ("amod", "compound")):
                break
            first = before
        return first

    def _last_marker(self, node: Node) -> Node | None:
        markers = [n for case in node.find("case") for n in (case, *case.find("fixed"))]
        return max((n for n in markers if n.at < node.at), key=lambda n: n.at, default=None)

    def _span(self, first: Node, last: Node) -> Span | None:
        words = [n.token for n in self._nodes[first.at : last.at + 1] if n.token.span]
        return span_of(words) if words else None


def _first_conjunct(node: Node) -> Node:
    return _first_conjunct(node.head) if node.relation == "conj" and node.head else node


def _ends_in_and(conjunct: Node) -> bool:
    """Whether a conjunct is part of a list, "a, b and c", and not one of a row of tags."""

    def has_and(node: Node) -> bool:
        return bool(node.find("cc")) or any(map(has_and, node.find("conj")))

    return has_and(_first_conjunct(conjunct))


def _describes(modifier: Node) -> bool:
    """Whether a word before a noun says how the thing looks, and not what it is."""
    return modifier.relation == "amod" or modifier.upos == "ADJ" or modifier.text in LOOKS


def _is_predicate(node: Node) -> bool:
    """An adjective said of something, or a verb with nothing to act on: a pose."""
    if node.upos == "VERB":
        takes = [
            n
            for n in node.find("obj", "obl", "ccomp", "xcomp")
            if not _is_place(n) or n.find("nmod")
        ]
        return not takes and node.text not in _EMPTY_VERBS and node.text.endswith(("ing", "ed"))
    said = _first_conjunct(node).find("cop") or node.relation == "xcomp"
    return (
        bool(said) and (node.upos == "ADJ" or node.text in LOOKS) and not node.find("obl", "case")
    )


def _is_place(node: Node) -> bool:
    described = any(n.text not in PLACES | {"far", "other"} for n in node.find("amod", "compound"))
    is_noun = node.upos in _NOUNS or bool(node.find("det"))  # not so in "a cat left of a dog"
    return node.text in PLACES and is_noun and not described and not node.find("nmod:poss")


def _is_negated(node: Node) -> bool:
    if any(child.text in _NEGATIONS for child in node.children):
        return True
    inherits = node.relation == "conj" and not node.find("det", "case", "nsubj")
    return node.head is not None and (inherits or node.relation == "obj") and _is_negated(node.head)


def _is_thing(node: Node) -> bool:
    if node.text in PRONOUNS:
        return node.relation in ("nsubj", "obj", "obl", "nmod")
    first = _first_conjunct(node)
    if node.upos not in _NOUNS or first.relation in ("compound", "amod", "flat", "fixed", "case"):
        return False
    if _is_negated(node) or _is_place(node) or _is_predicate(node) or node.text in ABSTRACT:
        return False
    if first.head and first.head.text in _QUOTING and first.head.at < first.at:
        return False
    markers = [case.text for case in first.find("case")]
    if node.upos == "PROPN" and markers == ["by"] and not first.find("det"):  # an artist
        return False
    of = any(case.text == "of" for inner in node.find("nmod") for case in inner.find("case"))
    if node.text in MEDIA:
        return bool(markers) if of else bool(node.find("det"))
    return not (of and node.text in AMOUNTS)
