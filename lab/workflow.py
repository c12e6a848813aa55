"""Turns a saved workflow into the API's form, as the ComfyUI page does when it queues one."""

import json
from pathlib import Path
from typing import Any

_WIDGET_TYPES = ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO")


def load_prompt(path: Path, object_info: dict[str, Any]) -> dict[str, Any]:
    """Nodes are keyed by their titles, or their types where they have none."""
    workflow = json.loads(path.read_bytes())
    nodes = [node for node in workflow["nodes"] if node["type"] != "Note"]
    keys = {node["id"]: node.get("title", node["type"]) for node in nodes}
    links = {link: [keys[source], slot] for link, source, slot, *_ in workflow["links"]}
    prompt = {}
    for node in nodes:
        inputs = _widgets(node.get("widgets_values", []), object_info[node["type"]])
        inputs |= {i["name"]: links[i["link"]] for i in node["inputs"] if i.get("link")}
        prompt[keys[node["id"]]] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def _widgets(values: list[Any], info: dict[str, Any]) -> dict[str, Any]:
    rest, inputs = iter(values), {}
    for group in ("required", "optional"):
        for name in info["input_order"].get(group, []):
            kind, *options = info["input"][group][name]
            is_widget = isinstance(kind, list) or kind in _WIDGET_TYPES
            # A workflow has no values for the inputs that were added after it was saved.
            if is_widget and (value := next(rest, None)) is not None:
                inputs[name] = value
                if options and options[0].get("control_after_generate"):
                    next(rest)
    return inputs
