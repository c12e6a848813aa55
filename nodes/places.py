"""Where each subject starts in the picture, for the editor's canvas."""

from ..binding.guidance.cast import Prior
from ..binding.host.text.subjects import locate_cast
from ..binding.methods.regions import MAX_SUBJECTS
from ..binding.spec import Spec
from ..binding.spec.model import Box

_GRID = 60  # halves, thirds, quarters, fifths and sixths are whole cells
_WHOLE = Box(0, 0, 100, 100)


def starting_boxes(spec: Spec) -> list[Box]:
    """Per subject that gets a region: its own box, or one round the ground that it starts with."""
    subjects = spec.subjects[:MAX_SUBJECTS]
    if not subjects:
        return []
    sides = Prior(locate_cast([], spec, subjects).with_rest(), (_GRID, _GRID)).sides
    boxes = []
    for subject, side in zip(subjects, sides, strict=False):
        cells = (side >= 0).all(0).nonzero().flip(1)
        edges = [*cells.amin(0), *cells.amax(0) + 1] if len(cells) else []
        found = Box(*(round(100 * int(edge) / _GRID) for edge in edges)) if edges else _WHOLE
        boxes.append(subject.box or found)
    return boxes
