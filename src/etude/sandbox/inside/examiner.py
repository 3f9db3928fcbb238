"""Runs tests against a solution in another sandbox. Its last line of output is the evidence that they ended."""

import json
import sys
from typing import Any

from remote import Channel, Gone, call


def _describe(error: Exception) -> str:
    return f"raised {type(error).__name__}: {error!s:.200}"


def examine(channel: Channel, job: dict[str, Any]) -> list[str | None]:
    """For each test, what went wrong."""
    scope: dict[str, Any] = {"__name__": "tests"}
    exec(job["given"], scope)
    try:
        solution = channel.listen()
        scope |= {name: getattr(solution, name) for name in job["names"]}
    except Exception as error:
        return [_describe(error) for _, counts in job["steps"] if counts]
    faults: list[str | None] = []
    for source, counts in job["steps"]:
        fault = channel.last_result = None
        try:
            exec(source, scope)
        except AssertionError:
            fault = f"returned {channel.last_result!r:.200}"
        except Exception as error:
            fault = _describe(error)
        if counts:
            faults.append(fault)
    return faults


def main() -> None:
    sys.set_int_max_str_digits(0)
    job = json.load(sys.stdin)
    try:
        faults = examine(Channel(job["fd"], {"call": call}), job)
    except Gone:
        sys.exit("It ended before its tests did.")
    print(f"\n{json.dumps(faults)}")


if __name__ == "__main__":
    main()
