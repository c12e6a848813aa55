"""The proving ground's one node."""

from comfy_api.latest import ComfyExtension, io

from .models import RECIPES, load


class ProvingGroundLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SemBindGroundLoader",
            display_name="Load Proving-Ground Model",
            category="semantic binding/lab",
            description="A tiny model of shapes or dressed animals. Give it a 256 x 256 latent.",
            inputs=[io.Combo.Input("name", options=list(RECIPES))],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, name: str) -> io.NodeOutput:
        return io.NodeOutput(*load(name))


class ProvingGround(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [ProvingGroundLoader]
