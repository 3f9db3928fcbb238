"""docs/settings.md, which scripts/settings_page.py writes."""

import re
import runpy

import pytest
from helpers import ROOT

from etude.config.section import Section
from etude.config.sources import KEYS, SECTIONS


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/settings_page.py"))


def test_the_page_is_current_and_has_every_setting(script):
    page = script["PAGE"].read_text(encoding="utf-8")
    assert page == script["page"](), "docs/settings.md is stale. Run `python scripts/settings_page.py`."
    assert sorted(re.findall(r"^- `([a-z_.]+)`†? \(", page, re.MULTILINE)) == sorted(KEYS)


class Undocumented(Section):
    group: int = 8


def test_a_setting_without_a_meaning_is_named(script, monkeypatch):
    monkeypatch.setitem(SECTIONS, "rollout", Undocumented)
    with pytest.raises(SystemExit, match=r"rollout\.group has no meaning"):
        script["entry"]("rollout.group")
