"""T2I-CompBench's scores (Huang et al., 2023), from 0 to 1."""

import re
from functools import cache
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from ...binding.extract import extract
from ...binding.spec.directions import Direction, direction_of

VQA, DETECTOR = "Salesforce/blip-vqa-base", "facebook/detr-resnet-50"
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MOST_OVERLAP, _NEAR, _CONFIDENT = 0.1, 150, 0.5  # _NEAR is in pixels of a 512 px picture
_LABELS = {
    **dict.fromkeys(["man", "woman", "boy", "girl"], "person"),
    **{"sofa": "couch", "television": "tv", "phone": "cell phone", "table": "dining table"},
    **{"computer": "laptop", "bag": "handbag", "desk": "dining table"},
}


@cache
def _load(name: str, kind: Any) -> tuple[Any, Any]:
    return transformers.AutoProcessor.from_pretrained(name), kind.from_pretrained(name).to(_DEVICE)


def questions(prompt: str) -> list[str]:
    """One for each noun phrase: "a red bench?"."""
    spec, asked = extract(prompt), []
    for entity in sorted(spec.entities):
        start = min([entity, *(a for e, a in spec.attributes if e == entity)]).start
        article = re.search(r"\b(an?|the) $", prompt[:start], re.IGNORECASE)
        asked.append(f"{prompt[article.start() if article else start : entity.end]}?")
    return asked or [f"{prompt}?"]


@torch.inference_mode()
def attribute_score(image: Image.Image, prompt: str) -> float:
    """The product, over the noun phrases, of BLIP's probability of "yes" against "no"."""
    processor, model = _load(VQA, transformers.BlipForQuestionAnswering)
    pixels = processor(images=image.convert("RGB"), return_tensors="pt").pixel_values.to(_DEVICE)
    seen, score = model.vision_model(pixels)[0], 1.0
    start = torch.tensor([[model.config.text_config.bos_token_id]], device=_DEVICE)
    answers = processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
    for question in questions(prompt):
        ids = processor.tokenizer(question, return_tensors="pt").input_ids.to(_DEVICE)
        asked = model.text_encoder(input_ids=ids, encoder_hidden_states=seen)[0]
        logits = model.text_decoder(input_ids=start, encoder_hidden_states=asked).logits
        score *= float(logits[0, 0, answers].softmax(0)[0])
    return score


def placement(subject: Tensor, other: Tensor, direction: Direction | None) -> float:
    """For two boxes (left, top, right, bottom) at 512 px. No direction means "near"."""
    right, down = ((subject - other).view(2, 2).mean(0)).tolist()
    if direction is None:
        return 1.0 if min(abs(right), abs(down)) < _NEAR else _NEAR / max(abs(right), abs(down))
    along, across = (down * direction[a] + right * direction[b] for a, b in ((0, 1), (1, 0)))
    overlap = float(box_iou(subject[None], other[None]))
    return float(along > abs(across)) * _MOST_OVERLAP / max(overlap, _MOST_OVERLAP)


@torch.inference_mode()
def position_score(image: Image.Image, prompt: str) -> float | None:
    """Half for the detections and half for their places. None if the detector lacks an object."""
    processor, model = _load(DETECTOR, transformers.DetrForObjectDetection)
    spec = extract(prompt)
    if not spec.relations:
        return None
    relation = min(spec.relations)
    names = [_LABELS.get(name, name) for name in (spec.text(end).lower() for end in relation[::2])]
    if not set(names) <= model.config.label2id.keys():
        return None
    outputs = model(**processor(images=image.convert("RGB"), return_tensors="pt").to(_DEVICE))
    (found,) = processor.post_process_object_detection(outputs, _CONFIDENT, [(512, 512)])
    scores = [found["scores"] * (found["labels"] == model.config.label2id[name]) for name in names]
    if not all(score.any() for score in scores):
        return 0.0
    subject, other = (found["boxes"][score.argmax()] for score in scores)
    total = sum(float(score.max()) for score in scores) / 4
    total += placement(subject, other, direction_of(spec, relation)) / 2
    return total if total >= 0.5 else 0.0
