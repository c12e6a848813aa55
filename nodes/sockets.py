"""The pack's own socket types and menu."""

from comfy_api.latest import io

CATEGORY = "semantic binding"
SpecType = io.Custom("SEMBIND_SPEC")
SettingsType = io.Custom("SEMBIND_SETTINGS")
