"""Keys, tokens and passwords, which must reach no file, page, tracker, message or process that has no use for them."""

from etude.secrets.scrubbing import HIDDEN, remember, scrubbed
from etude.secrets.settings import redacted
from etude.secrets.variables import child_variables

__all__ = ["HIDDEN", "child_variables", "redacted", "remember", "scrubbed"]
