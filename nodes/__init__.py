"""The nodes: schemas and tooltips. Ids, input names and their order are the public interface."""

from comfy_api.latest import ComfyExtension, io

from . import route
from .bindings import EditBindings, EncodeBindings, ExtractBindings
from .inspection import InspectBindings
from .llm import FromLLM, LLMPrompt
from .prompt import BindPrompt
from .rbind import ApplyRBind, RBindKSampler
from .settings import RBindSettings
from .structure import StructureDiffusion
from .subjects import SubjectMasks, SubjectOptions


class SemanticBinding(ComfyExtension):
    def __init__(self) -> None:  # older hosts do not call on_load
        from server import PromptServer  # only a running host can import this

        PromptServer.instance.routes.post(route.PATH)(route.edit)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            BindPrompt,
            SubjectOptions,
            SubjectMasks,
            ExtractBindings,
            LLMPrompt,
            FromLLM,
            EditBindings,
            EncodeBindings,
            StructureDiffusion,
            ApplyRBind,
            RBindKSampler,
            RBindSettings,
            InspectBindings,
        ]
