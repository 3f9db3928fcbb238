from types import SimpleNamespace

import pytest

from etude.runs import progress


@pytest.mark.parametrize(
    ("token_limit", "left"), [(None, "1:39:00"), (10**9, "1:39:00"), (2000, "0:03:00"), (400, "0:00:00")]
)
def test_the_time_left_is_to_the_nearer_of_the_last_step_and_the_token_limit(token_limit, left, monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 60]).__next__))
    with progress.Progress("step", 0, 100, token_limit) as bar:
        bar.show_row({"step": 1, "tokens": 500, "seconds": 60, "reward": 0, "accuracy": 0})
    assert capsys.readouterr().err.endswith(f"{left} left\n")
