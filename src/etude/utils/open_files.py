"""The process's limit on open files, which each connection counts against."""

import resource

MOST_FILES = 1 << 16
# macOS reports no hard limit, but refuses a soft one above this.
OPEN_MAX = 10_240


def raise_file_limit() -> int:
    """Raise the soft limit towards the hard one, and return how many files may then be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = OPEN_MAX if hard == resource.RLIM_INFINITY else min(hard, MOST_FILES)
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
