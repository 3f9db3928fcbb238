"""Settings: what they are, and where they come from."""

from etude.config.schema import Config
from etude.config.sources import Settings, load_config, read_settings

__all__ = ["Config", "Settings", "load_config", "read_settings"]
