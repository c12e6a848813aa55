"""How long the quick nodes and the editor's route take, through a real server."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from ..server import Server, serve

_WORDS = (10, 100, 500, 2500)
_REPEATS = 7
_BEFORE = {"encode": ["extract"], "inspect": ["extract", "encode"]}


def _prompt(rng: random.Random, words: int) -> str:
    def thing() -> str:
        look = rng.choice("rusty teal woollen tiny amber striped glossy ancient".split())
        return f"a {look} {rng.choice('kettle heron wagon lantern otter tower kite'.split())}"

    links = ("beside", "under", "holding", "left of")
    return ". ".join(f"{thing()} {rng.choice(links)} {thing()}" for _ in range(-(-words // 7)))


def _jobs(server: Server) -> dict[str, Callable[[str], Any]]:
    def node(kind: str, **inputs: Any) -> dict[str, Any]:
        return {"class_type": kind, "inputs": inputs}

    def run(text: str, last: str, slot: int) -> float:
        """The server's own time for the job, which leaves out polling."""
        graph = {
            "load": node("SemBindGroundLoader", name="unet_grounded"),
            "empty": node("EmptyLatentImage", width=256, height=256, batch_size=1),
            "extract": node("SemBindExtract", text=text, extractor="builtin"),
            "encode": node("SemBindEncode", clip=["load", 1], spec=["extract", 0]),
            "bind": node("SemBindPrompt", clip=["load", 1], text=text, strength=1.0, edits=""),
            "stock": node("CLIPTextEncode", clip=["load", 1], text=text),
            "inspect": node(
                "SemBindInspect", model=["load", 0], conditioning=["encode", 0], latent=["empty", 0]
            ),
            # An output node for any type, with no cost of its own worth counting.
            "out": node("PreviewAny", source=[last, slot]),
        }
        # Extract and Inspect are output nodes, which would run whether they are needed or not.
        needed = {"load", "empty", "out", last, *_BEFORE.get(last, ())}
        job = server.queue({key: graph[key] for key in needed})
        server.result(job)
        messages = server.get(f"/history/{job}").json()[job]["status"]["messages"]
        return float(messages[-1][1]["timestamp"] - messages[0][1]["timestamp"])

    def edit(text: str) -> float:
        start = time.perf_counter()
        body = {"prompt": text, "verb": "remove", "places": [[1, 2]]}
        server.post("/semantic_binding/edit", body).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    return {
        "extract": lambda text: run(text, "extract", 1),
        "extract, encode": lambda text: run(text, "encode", 0),
        "bind prompt": lambda text: run(text, "bind", 0),
        "stock CLIPTextEncode": lambda text: run(text, "stock", 0),
        "extract, encode, inspect": lambda text: run(text, "inspect", 1),
        "editor click": edit,
    }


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
