"""The nodes through a real server's API."""

import asyncio
import json
import shutil
import subprocess
import sys
import zipfile

import aiohttp
import pytest
from semantic_binding.lab import demo
from semantic_binding.lab.bench import compbench
from semantic_binding.lab.ground import characters
from semantic_binding.lab.server import ROOT, ServerError, serve
from semantic_binding.lab.workflow import load_prompt

RBIND_WORKFLOW = demo.WORKFLOW.with_name("proving_ground.json")
STOCK = "model seed steps cfg sampler_name scheduler positive negative latent_image denoise"
# Stored workflows rely on these. New inputs are optional and go last.
INTERFACE = {
    "SemBindPrompt": "clip text strength edits conditioning subjects",
    "SemBindSubject": "subject lora_name strength mask subjects",
    "SemBindMasks": "model conditioning latent subject",
    "SemBindExtract": "text extractor",
    "SemBindLLMPrompt": "text",
    "SemBindFromLLM": "text reply",
    "SemBindEdit": "spec edits",
    "SemBindEncode": "clip spec conditioning",
    "SemBindStructure": "model clip conditioning mode strength",
    "SemBindRBind": "model preset strength settings",
    "SemBindKSampler": f"{STOCK} preset strength settings",
    "SemBindSettings": "focus_weight attribute_weight relation_weight direction_weight window "
    "updates step step_rule layers noise_candidates part_weight count_weight",
    "SemBindInspect": "model conditioning latent image",
}


def demo_prompt(server, **sampler):
    prompt = load_prompt(RBIND_WORKFLOW, server.get("/object_info").json())
    prompt["EmptyLatentImage"]["inputs"]["batch_size"] = 1
    prompt["SemBindKSampler"]["inputs"] |= sampler
    return prompt


@pytest.mark.parametrize("node", INTERFACE)
def test_each_node_keeps_its_inputs_and_has_tooltips_and_help(server, node):
    info = server.get("/object_info").json()
    groups = [info[node]["input"].get(group, {}) for group in ("required", "optional")]
    assert [name for group in groups for name in group] == INTERFACE[node].split()
    assert all(options["tooltip"] for group in groups for _, options in group.values())
    assert info["KSampler"]["input_order"]["required"] == STOCK.split()
    page = server.get(f"/extensions/semantic-binding/docs/{node}.md")
    assert page.text.startswith(f"# {info[node]['display_name']}")


def test_the_demo(tmp_path):
    demo.main(["--out", str(tmp_path)])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["plain"] <= 0.4
    assert summary["guided"] >= 0.85
    assert (tmp_path / "comparison.png").stat().st_size > 5000


def events(server, prompt, cancel_at=None):
    """What the page would be sent about the guided sampler: progress values, and `preview`."""

    async def listen():
        seen, node = [], None
        async with (
            aiohttp.ClientSession() as http,
            http.ws_connect(f"{server.url}/ws?clientId=t") as ws,
        ):
            server.queue(prompt, client_id="t")
            async for message in ws:
                if message.type == aiohttp.WSMsgType.BINARY:
                    seen += ["preview"] * (node == "SemBindKSampler")
                    continue
                kind, data = message.json()["type"], message.json()["data"]
                node = data["node"] if kind == "executing" else node
                if kind == "progress" and node == "SemBindKSampler":
                    seen.append(data["value"])
                    if data["value"] == cancel_at:
                        server.post("/interrupt", {})
                if kind in ("execution_success", "execution_interrupted", "execution_error"):
                    return [*seen, kind]

    return asyncio.run(asyncio.wait_for(listen(), 120))


def test_progress_preview_and_cancel(server):
    seen = events(server, demo_prompt(server, steps=5, seed=11))
    assert [value for value in seen if isinstance(value, int)] == [1, 2, 3, 4, 5]
    assert "preview" in seen
    assert seen[-1] == "execution_success"
    seen = events(server, demo_prompt(server, steps=2000, preset="paper"), cancel_at=2)
    assert seen[-1] == "execution_interrupted"
    assert len(seen) < 1000
    assert events(server, demo_prompt(server, steps=2, seed=12))[-1] == "execution_success"


def test_the_nodes_say_what_they_did(server):
    prompt = demo_prompt(server, steps=4)
    prompt["SemBindEdit"]["inputs"]["edits"] = "hat: red"
    prompt["SemBindExtract"]["inputs"]["text"] += "."  # so that it is not answered from the cache
    outputs = server.run(prompt)
    assert outputs["SemBindExtract"]["text"][0].startswith("ring: red\ncross: blue")
    report = outputs["SemBindKSampler"]["text"][0]
    assert report.startswith("Guided")
    assert '"hat" is not in the prompt' in report
    prompt["SemBindExtract"]["inputs"]["text"] = "masterpiece"
    assert "nothing to bind" in server.run(prompt)["SemBindKSampler"]["text"][0]
    prompt["SemBindKSampler"]["inputs"]["positive"] = ["Negative", 0]
    with pytest.raises(ServerError, match=r"SemBindKSampler: .*no bindings.*Bind Prompt"):
        server.run(prompt)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([], "should be an object"),
        ({"prompt": 1}, "valid string"),
        ({"prompt": "a cat", "verb": "eat"}, "verb"),
        ({"prompt": "a cat", "verb": "attach", "places": [[0, 1]]}, "Select them again"),
        ({"prompt": "a cat", "verb": "place", "places": [[1, 2]], "value": [9, 0, 5, 5]}, "box"),
        ({"prompt": "a cat", "edits": "cat >"}, "line 1"),
        ({"prompt": "a" * 20_001, "bindings": ""}, "limit is 20,000"),
    ],
)
def test_the_route_names_bad_input(server, body, cause):
    response = server.post("/semantic_binding/edit", body)
    assert response.status_code == 400
    assert cause in response.json()["error"]


def tracked(*options):
    command = ["git", "-C", ROOT, "ls-files", *options]
    return set(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    )


@pytest.mark.parametrize("how", ["clone", "archive"])
def test_the_main_job_runs_as_installed(how):
    def install(custom_nodes):
        pack = custom_nodes / "My pack-v1.0 (copy)"
        if how == "clone":
            subprocess.run(["git", "clone", "-q", ROOT.as_uri(), pack], check=True)
            return pack
        for name in tracked() - tracked("-ci", "--exclude-from", ROOT / ".comfyignore"):
            (pack / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, pack / name)
        assert not (pack / "lab").exists()
        return pack

    with serve(install=install) as own:
        assert own.run(demo_prompt(own, steps=2))["SemBindKSampler"]["text"][0].startswith("Guided")


def test_the_wheel_holds_one_import_package(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {
        "semantic_binding"
    }
    assert "semantic_binding/binding/extract/builtin.safetensors" in names


def test_the_llm_structure_settings_and_inspect_nodes_in_one_graph(server):
    prompt = demo_prompt(server, steps=4, model=["structure", 0], positive=["structure", 1])
    load, encoded = "SemBindGroundLoader", ["SemBindEncode", 0]
    reply = json.dumps({"objects": {"ring": ["green"], "cross": ["white"]}})
    settings = server.get("/object_info/SemBindSettings").json()["SemBindSettings"]["input"]
    defaults = {name: options.get("default") for name, (_, options) in settings["required"].items()}
    added = {
        "ask": ("SemBindLLMPrompt", {"text": "a green ring and a white cross"}),
        "read": ("SemBindFromLLM", {"text": ["ask", 1], "reply": reply}),
        "structure": (
            "SemBindStructure",
            {"model": [load, 0], "clip": [load, 1], "conditioning": encoded}
            | {"mode": "auto", "strength": 1.0},
        ),
        "settings": ("SemBindSettings", defaults | {"step_rule": "gradient", "window": 1.0}),
        "inspect": (
            "SemBindInspect",
            {"model": [load, 0], "conditioning": encoded, "latent": ["SemBindKSampler", 0]},
        ),
        "heatmaps": ("PreviewImage", {"images": ["inspect", 0]}),
    }
    prompt |= {key: {"class_type": kind, "inputs": given} for key, (kind, given) in added.items()}
    prompt["SemBindEdit"]["inputs"]["spec"] = ["read", 0]
    prompt["SemBindKSampler"]["inputs"]["settings"] = ["settings", 0]
    texts = {key: output.get("text", [""])[0] for key, output in server.run(prompt).items()}
    assert texts["read"].startswith("ring: green\ncross: white")
    assert texts["structure"] == "Mode: conjunction.\n[a green ring]\n[a white cross]"
    assert texts["SemBindKSampler"].startswith("Guided 4 of 4 steps")
    assert "cross: white" in texts["inspect"]


def test_bind_prompt_with_a_linked_text_logs_its_report_and_follows_an_edit(server):
    prompt = load_prompt(demo.WORKFLOW, server.get("/object_info").json())
    del prompt["Plain picture"]
    text = prompt["SemBindPrompt"]["inputs"]["text"]
    prompt["text"] = {"class_type": "PrimitiveStringMultiline", "inputs": {"value": text}}
    prompt["SemBindPrompt"]["inputs"] |= {"text": ["text", 0], "edits": "[place] cat: right"}
    outputs = server.run(prompt)
    assert (
        "cat (right): a cat wearing a red hat and a blue coat"
        in outputs["SemBindPrompt"]["text"][0]
    )
    assert "Bind Prompt: Regions acted" in (server.base / "server.log").read_text(encoding="utf-8")
    placed = characters.Caption.parse(text.replace("a cat", "a cat on the right"))
    assert sum(demo.shows(image, placed) for image in server.images(outputs["Guided picture"])) >= 3


def test_compbench_can_run_bind_prompt(server):
    settings = {"size": 256, "steps": 4, "cfg": 3.0, "checkpoint": ""}
    pictures = set()
    for method in ("plain", "regions", "balanced"):
        graph = compbench.workflow(settings, "a red ring and a blue cross", method, 0)
        graph["load"] = {"class_type": "SemBindGroundLoader", "inputs": {"name": "unet_grounded"}}
        pictures.add(server.images(server.run(graph)["out"])[0].tobytes())
    assert len(pictures) == 3
