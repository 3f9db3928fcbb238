"""The worker process on pipes."""

import pytest

from etude.errors import EtudeError
from etude.utils.secrets import child_variables
from etude.utils.workers import Worker, WorkerDied

SERVED = """
import os
from etude.errors import EtudeError

def serve(greeting):
    print("This is no answer.")

    def answer(word):
        if word == "refuse":
            raise EtudeError("Refused.")
        if word == "die":
            os._exit(3)
        return f"{greeting} {os.environ.get(word)}" * 100_000

    return answer
"""


def test_a_worker_answers_the_last_call_with_only_its_own_variables_and_reports_its_death(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(SERVED)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PRIVATE", "yes")
    worker = Worker("served:serve", "Hello", child_variables() | {"GIVEN": "given"})
    worker.send("GIVEN")  # Its answer fills the pipe, and is never asked for.
    worker.send("refuse")
    assert worker.call("PRIVATE").startswith("Hello None")
    with pytest.raises(EtudeError, match="Refused"):
        worker.call("refuse")
    assert worker.call("GIVEN").startswith("Hello given")
    with pytest.raises(WorkerDied, match="status 3"):
        worker.call("die")
    worker.close()
