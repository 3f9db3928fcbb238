"""A taskset of `verifiers.v1` whose tool returns a picture."""

import io

import PIL.Image
import verifiers.v1 as vf
from mcp.server.fastmcp import Image
from sums_v1 import Sum, SumData, Sums

__all__ = ["Colours"]


class Camera(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "camera"

    @vf.tool
    def look(self) -> Image:
        """Take a picture."""
        PIL.Image.new("RGB", (16, 16), "red").save(file := io.BytesIO(), "png")
        return Image(data=file.getvalue(), format="png")


class Colours(Sums):
    INFINITE = False

    def load(self):
        return [Sum(SumData(prompt=prompt, answer="red"), self.config.task) for prompt in ("Colour?", "Hue?")]

    @classmethod
    def toolsets(cls, config):
        return [Camera(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Camera.run()
