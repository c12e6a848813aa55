"""Subject Options: a mask and LoRAs for each subject, as Bind Prompt encodes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..errors import BindingError
from ..guidance.targets import Targets
from ..host.lora.files import LoraFile, Patches, clip_with
from ..host.sampling.joining import conditioning_with
from ..host.sampling.method import Listener
from ..host.text.conditioning import KEY, Bindings, encode
from ..host.text.splicing import spliced
from ..host.text.subjects import encode_apart, is_parted_by_break
from ..host.text.tokens import Encoded
from ..host.types import Clip, Conditioning
from ..spec import Spec
from ..spec.choice import choose_subject
from .lora import Lora, LorasRequest
from .regions import MAX_SUBJECTS, bind, cast_of, left_out, needless
from .sharing import NoRegions, Prepared


@dataclass(frozen=True, eq=False)
class Option:
    """One Subject Options node."""

    subject: str
    lora: LoraFile | None = None
    strength: float = 1.0
    mask: Tensor | None = None  # (H, W), from 0 to 1


@dataclass(frozen=True)
class EvenMask:
    """A mask with one value says nothing of where its subject is."""

    name: str
    value: float


def bind_subjects(
    clip: Clip,
    spec: Spec,
    strength: float,
    options: Sequence[Option],
    annotate: Conditioning | None = None,
    listener: Listener | None = None,
) -> tuple[Conditioning, list[object]]:
    """As `bind`, with the subjects' masks and LoRAs."""
    subjects = spec.subjects[:MAX_SUBJECTS]
    listed, names = [(spec, s) for s in subjects], [spec.text(s.noun) for s in subjects]
    chosen = [(choose_subject(listed, option.subject), option) for option in options]
    masks = _masks(chosen, names)
    # How much a subject's LoRAs count at least and at most, anywhere in the picture.
    ranges = [(float(len(spec.subjects) == 1), 1.0)] * len(subjects)
    for member, mask in masks.items():
        ranges[member] = (float(mask.min()), float(mask.max()))
    even = [EvenMask(names[m], ranges[m][0]) for m in masks if ranges[m][0] == ranges[m][1]]
    masks = {m: mask for m, mask in masks.items() if ranges[m][0] < ranges[m][1]}
    loras: list[Lora] = []
    for_text: list[Patches] = []
    for member, option in chosen:
        if option.lora and option.strength and ranges[member][1]:
            patches, rest = option.lora.for_text(clip)
            loras.append(Lora(member, names[member], rest, option.strength, *ranges[member]))
            for_text.append(patches)
    if not loras and not (masks and strength):
        encoded, facts = bind(clip, spec, strength, annotate, listener)
        return encoded, [*facts, *even]

    why = None if masks else needless(spec)
    if strength == 0 and all(lora.is_even for lora in loras):
        why = NoRegions.STRENGTH_IS_0
    request = LorasRequest(strength, tuple(loras), why, listener=listener)
    texts = list(zip(for_text, loras, strict=True))
    everywhere = clip_with(clip, ((p, lora.strength * lora.least) for p, lora in texts))
    clips = [
        clip_with(
            everywhere, ((p, x.strength * (x.most - x.least)) for p, x in texts if x.member == m)
        )
        for m in range(len(subjects))
    ]
    made: list[Prepared] = []

    def prepare(bindings: Bindings, encoders: list[Encoded]) -> Bindings:
        cast = cast_of(spec, encoders)
        members = (replace(member, mask=masks.get(m)) for m, member in enumerate(cast.members))
        apart = {c: [] if why else encode_apart(c, spec, subjects) for c in dict.fromkeys(clips)}
        own = [apart[c][m] for m, c in enumerate(clips) if apart[c]]
        made.append(Prepared(replace(cast, members=tuple(members)), own))
        targets = _placed(bindings.targets, {at for m in masks for at in cast.members[m].noun})
        return replace(bindings, targets=targets).carrying(request, made[0])

    is_chunked = annotate is None and not why and strength > 0 and is_parted_by_break(spec)
    encoded = encode(clip, spec, annotate, is_chunked, prepare)
    own = [b for _, extra in encoded for b in extra.get(KEY, ()) if b.prepared_by(request)]
    words = [(c, m.words) for c, m in zip(clips, made[0].cast.members, strict=True)]
    encoded, variants = spliced(encoded, own, clip, everywhere, words)
    made[0].variants.extend(variants)
    return conditioning_with(encoded, request), [*left_out(spec), *even]


def _masks(chosen: list[tuple[int, Option]], names: list[str]) -> dict[int, Tensor]:
    masks: dict[int, Tensor] = {}
    for member, option in chosen:
        if option.mask is not None and not masks.setdefault(member, option.mask).equal(option.mask):
            raise BindingError(
                f"Subject {member + 1}, {names[member]}, has two different masks. Connect one, or "
                "name another subject in one of the Subject Options nodes."
            )
    return masks


def _placed(targets: Targets, nouns: set[int]) -> Targets:
    """R-Bind must not pull the subjects with these token positions out of their masks."""
    masked = {
        entity
        for entity in targets.owners.values()
        if any(nouns.intersection(word.positions) for word in targets.entities[entity])
    }
    return replace(targets, placed=targets.placed | masked)
