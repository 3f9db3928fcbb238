"""Settings: what they are, and where they come from."""

from etude.config.discovery import SearchConfig
from etude.config.schema import Config
from etude.config.sources import Settings, load_as, load_config, read_settings

__all__ = ["Config", "SearchConfig", "Settings", "load_as", "load_config", "read_settings"]
