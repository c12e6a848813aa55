"""The nodes: schemas and tooltips. Ids, input names and their order are the public interface."""

from comfy_api.latest import ComfyExtension, io

from .bindings import EditBindings, EncodeBindings, ExtractBindings
from .llm import FromLLM, LLMPrompt
from .rbind import ApplyRBind, RBindKSampler
from .settings import RBindSettings


class SemanticBinding(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            ExtractBindings,
            LLMPrompt,
            FromLLM,
            EditBindings,
            EncodeBindings,
            ApplyRBind,
            RBindKSampler,
            RBindSettings,
        ]
