"""Environment variables: the keys among them, and which of them a child process gets."""

import os
import re
import shlex
from fnmatch import fnmatchcase

from etude.utils.secrets.names import is_secret, looks_random, suspicion
from etude.utils.secrets.scrubbing import ISSUED_KEY, URL_PASSWORD, remember

# What any program needs to start, to find its libraries and to keep to its share of the cores.
BASIC = """
    PATH HOME USER LOGNAME SHELL TERM LANG LANGUAGE LC_* TZ TMPDIR TEMP TMP XDG_* LD_* DYLD_*
    PYTHON* VIRTUAL_ENV CONDA_PREFIX PYENV_* OMP_* MKL_* OPENBLAS_*
    SYSTEMROOT SYSTEMDRIVE COMSPEC PATHEXT USERPROFILE USERNAME APPDATA LOCALAPPDATA
"""
# What a program needs to download, as `uvx` and `npx` do before they start a server.
NETWORK = (
    *(case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)),
    *("SSL_CERT_*", "*_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "UV_*", "PIP_*", "NPM_CONFIG_*", "npm_config_*"),
)


def child_variables(*needed: str) -> dict[str, str]:
    """The environment for a child process: `BASIC`, and the `needed` names or patterns, such as 'CUDA_*'.

    A variable that holds a secret is passed on only if it is named in full.
    """
    patterns = (*BASIC.split(), *needed)
    return {
        name: value
        for name, value in os.environ.items()
        if name in patterns or (any(fnmatchcase(name, pattern) for pattern in patterns) and not _secrets(name, value))
    }


def split_command(command: str) -> tuple[dict[str, str], list[str]]:
    """A command line's leading `NAME=value` words, as a shell reads them, and the rest. Raises ValueError."""
    words, variables = shlex.split(command), {}
    while words and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        variables[assignment[1]], words = assignment[2], words[1:]
    if not words:
        raise ValueError("It names no program")
    return variables, words


def remember_variables() -> None:
    """Remember the keys in the environment variables, since a user's code may read one and quote it in an error."""
    for name, value in os.environ.copy().items():
        for secret in filter(looks_random, _secrets(name, value)):
            remember(secret)


def _secrets(name: str, value: str) -> list[str]:
    if is_secret(value, suspicion(name)) and name != "PWD":
        return [value.strip()]
    return [*ISSUED_KEY.findall(value), *(found.partition(":")[2] for found in URL_PASSWORD.findall(value))]
