"""How long the quick nodes and the editor's route take, through a real server."""

import json
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ...nodes.subjects import NO_LORA
from ..server import Server, serve

_WORDS = (10, 100, 500, 2500)
_REPEATS = 7
_CLIP, _LOOKING = ["load", 1], {"model": ["load", 0], "latent": ["latent", 0]}
# A job's name, its last node, and the output that is asked for.
_JOBS = {
    "stock CLIPTextEncode": ("stock", 0),
    "bind prompt": ("bind", 0),
    "subject options, bind prompt": ("options", 0),
    "bind prompt, structure": ("structure", 1),
    "bind prompt, masks": ("masks", 0),
    "extract": ("extract", 1),
    "extract, edit": ("edit", 1),
    "extract, encode": ("encode", 0),
    "extract, encode, inspect": ("inspect", 1),
    "llm prompt": ("ask", 0),
    "from llm": ("reply", 1),
}


def _prompt(rng: random.Random, words: int) -> str:
    def thing() -> str:
        look = rng.choice("rusty teal woollen tiny amber striped glossy ancient".split())
        return f"a {look} {rng.choice('kettle heron wagon lantern otter tower kite'.split())}"

    links = ("beside", "under", "holding", "left of")
    return ". ".join(f"{thing()} {rng.choice(links)} {thing()}" for _ in range(-(-words // 7)))


def _graph(text: str) -> dict[str, tuple[str, dict[str, Any]]]:
    bind = {"clip": _CLIP, "text": text, "strength": 1.0, "edits": ""}
    things = re.findall(r"a (\w+) (\w+)", text)[:256]  # the most that a reply may list
    reply = json.dumps({"objects": [{"name": n, "attributes": [look]} for look, n in things]})
    phrases = {"model": ["load", 0], "clip": _CLIP, "mode": "values", "strength": 1.0}
    first = {"subject": "1", "lora_name": NO_LORA, "strength": 1.0, "mask": ["mask", 0]}
    return {
        "load": ("SemBindGroundLoader", {"name": "unet_grounded"}),
        "image": ("EmptyImage", {"width": 256, "height": 256, "batch_size": 1, "color": 99}),
        "latent": ("VAEEncode", {"pixels": ["image", 0], "vae": ["load", 2]}),
        "mask": ("SolidMask", {"value": 0.5, "width": 1024, "height": 1024}),
        "stock": ("CLIPTextEncode", {"clip": _CLIP, "text": text}),
        "bind": ("SemBindPrompt", bind),
        "subject": ("SemBindSubject", first),
        "options": ("SemBindPrompt", bind | {"subjects": ["subject", 0]}),
        "structure": ("SemBindStructure", phrases | {"conditioning": ["bind", 0]}),
        "masks": ("SemBindMasks", _LOOKING | {"conditioning": ["bind", 0], "subject": ""}),
        "extract": ("SemBindExtract", {"text": text, "extractor": "builtin"}),
        "edit": ("SemBindEdit", {"spec": ["extract", 0], "edits": f"- {things[0][1]}"}),
        "encode": ("SemBindEncode", {"clip": _CLIP, "spec": ["extract", 0]}),
        "inspect": ("SemBindInspect", _LOOKING | {"conditioning": ["encode", 0]}),
        "ask": ("SemBindLLMPrompt", {"text": text}),
        "reply": ("SemBindFromLLM", {"text": text, "reply": reply}),
    }


def _jobs(server: Server) -> dict[str, Callable[[str], Any]]:
    def run(last: str, slot: int, text: str) -> float:
        """The server's own time for the job, which leaves out polling."""
        # An output node for any type, with no cost of its own worth counting.
        graph, needed = _graph(text), ["out"]
        graph["out"] = "PreviewAny", {"source": [last, slot]}
        for key in needed:  # other output nodes would run whether they are needed or not
            needed += [value[0] for value in graph[key][1].values() if isinstance(value, list)]
        job = server.queue({k: {"class_type": graph[k][0], "inputs": graph[k][1]} for k in needed})
        server.result(job)
        messages = server.get(f"/history/{job}").json()[job]["status"]["messages"]
        return float(messages[-1][1]["timestamp"] - messages[0][1]["timestamp"])

    def edit(text: str) -> float:
        start = time.perf_counter()
        body = {"prompt": text, "verb": "remove", "places": [[1, 2]]}
        server.post("/semantic_binding/edit", body).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    return {name: partial(run, *end) for name, end in _JOBS.items()} | {"editor click": edit}


def latencies() -> dict[str, dict[int, float]]:
    """Median milliseconds by prompt length in words. Every prompt is new, so nothing is cached."""
    rng = random.Random(0)
    with serve() as server:
        return {
            name: {
                words: statistics.median(job(_prompt(rng, words)) for _ in range(_REPEATS))
                for words in _WORDS
            }
            for name, job in _jobs(server).items()
        }
