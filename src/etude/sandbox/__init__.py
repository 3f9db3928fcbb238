"""Running code that a model wrote."""

from etude.sandbox.process import Ran, Sandbox

__all__ = ["Ran", "Sandbox"]
