"""Prints the bindings of each prompt in a file, as JSONL: `python dev.py extract FILE`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from ..binding.errors import BindingError
from ..binding.extract import extract
from ..binding.spec import Spec


def to_row(spec: Spec) -> dict[str, Any]:
    return {
        "prompt": spec.prompt,
        "entities": [spec.text(entity) for entity in sorted(spec.entities)],
        "attributes": [list(map(spec.text, pair)) for pair in sorted(spec.attributes)],
        "relations": [list(map(spec.text, triple)) for triple in sorted(spec.relations)],
        "subjects": [
            {
                "noun": spec.text(subject.noun),
                "spans": sorted(subject.words),
                "parts": [spec.text(part) for part in sorted(subject.parts)],
                "place": subject.place,
                "count": subject.count,
            }
            for subject in spec.subjects
        ],
    }


def prompt_of(line: str, is_json: bool) -> str:
    try:
        prompt = json.loads(line)["prompt"] if is_json else line
    except (ValueError, KeyError, TypeError):
        prompt = None
    if not isinstance(prompt, str):
        raise BindingError('expected a JSON object with a "prompt" string.')
    return prompt


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py extract", description=__doc__)
    parser.add_argument("file", type=Path, help='one prompt a line, or JSONL with "prompt"')
    path = parser.parse_args(argv).file
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    is_json = path.suffix == ".jsonl" or text.lstrip().startswith('{"')
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                print(json.dumps(to_row(extract(prompt_of(line, is_json)))))
            except BindingError as error:
                sys.exit(f"{path}, line {number}: {error}")
