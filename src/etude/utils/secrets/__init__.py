"""Keys, tokens and passwords, which must reach no file, page, tracker, message or process that has no use for them."""

from etude.utils.secrets.scrubbing import HIDDEN, remember, scrubbed
from etude.utils.secrets.settings import redacted
from etude.utils.secrets.variables import child_variables

__all__ = ["HIDDEN", "child_variables", "redacted", "remember", "scrubbed"]
