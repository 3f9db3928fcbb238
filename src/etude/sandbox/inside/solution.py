"""Runs the code under test, and then answers the examiner's calls. It never sees the tests."""

import json
import os
import sys

from remote import OPERATIONS, Channel, Gone


def main() -> None:
    job = json.load(sys.stdin)
    channel = Channel(job["fd"], OPERATIONS)
    module = sys.modules["solution"] = type(sys)("solution")
    try:
        try:
            for source in job["sources"]:
                exec(compile(source, "solution.py", "exec"), vars(module))
            channel.send("answer", module, None)
        except Exception as error:
            channel.report(error)
        channel.listen()
    except Gone:
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
