"""Train for some seconds with whichever Etude can be imported, and print the held-out accuracies as JSON.

It reads a pickled job from standard input, and uses only what the last release has too.
"""

import json
import pickle
import sys
import tempfile

import etude


def main() -> None:
    settings, seconds, more = pickle.load(sys.stdin.buffer)
    quiet = {"steps": 100_000, "eval.every": 0, "eval.at_start": False, "checkpoint.every": 0, "checkpoint.best": False}
    with tempfile.TemporaryDirectory() as out:
        run = etude.train(**settings | quiet, callbacks=[lambda row: row["seconds"] >= seconds], out=out)
        last = run.metrics[-1]
        accuracies = {"held-out": last["eval_accuracy"]}
        for name, rows in more.items():
            accuracies[name] = etude.evaluate(run.path, eval=rows, reward=settings["reward"])["accuracy"]
    print(json.dumps({"steps": last["step"], "seconds": last["seconds"], "accuracies": accuracies}))


if __name__ == "__main__":
    main()
