"""Imports point one way, and only the host folder knows the insides of ComfyUI."""

import ast
from importlib.util import resolve_name

import pytest
from semantic_binding.lab.server import ROOT

HOST = {"comfy", "comfy_api", "comfy_execution", "comfy_extras", "folder_paths", "nodes", "server"}
# Each folder of binding/, and what it may import of the others, of torch and of ComfyUI.
ALLOWED = {
    "spec": set(),
    "extract": {"spec", "torch"},
    "guidance": {"spec", "torch"},
    "host": {"guidance", "spec", "torch", "ComfyUI"},
    "methods": {"host", "guidance", "spec", "torch"},
}


def imported(path):
    package = ".".join(("pack", *path.relative_to(ROOT).parent.parts))
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    first, *rest = name.split(".")
    if first == "pack":
        return rest[1] if rest[0] == "binding" else rest[0]
    return "ComfyUI" if first in HOST else "torch" if first == "torch" else None


@pytest.mark.parametrize(
    "folder", sorted(p.parent.name for p in ROOT.glob("binding/*/__init__.py"))
)
def test_imports_point_one_way(folder):
    allowed = ALLOWED[folder] | {folder, "errors", None}
    found = [(p.name, n) for p in (ROOT / "binding" / folder).rglob("*.py") for n in imported(p)]
    assert found
    assert [pair for pair in found if layer_of(pair[1]) not in allowed] == []


def test_the_pack_does_not_import_the_lab():
    names = [name for path in (ROOT / "nodes").glob("*.py") for name in imported(path)]
    assert "methods" in map(layer_of, names)
    assert "lab" not in map(layer_of, names)
