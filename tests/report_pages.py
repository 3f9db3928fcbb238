"""Reports as Chromium shows them, and runs with made-up metrics to report on."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import TESTS

from etude.runs.folder import RunFolder

HOSTILE = "</div></script><script>document.title='run over'</script><img src=x onerror=\"document.title='run over'\">"
FIXTURE = TESTS / "format-1"
# Headless Chromium's window is at least 500 px wide, so narrow pages are opened in frames.
PHONE = """<title>Phone · Etude</title><pre></pre><script>
const frames = PAGES.map(src => Object.assign(document.createElement("iframe"), {src, width: 390, height: 800}));
document.body.append(...frames);
onload = () => document.querySelector("pre").textContent = JSON.stringify(frames.map(frame => {
  const page = frame.contentDocument, root = page.documentElement;
  const all = selector => [...page.querySelectorAll(selector)];
  const tables = all("table").map(table => [
    table.className == "before-after" ? table.className : table.previousElementSibling.textContent,
    [...table.rows].slice(1).map(row => Object.fromEntries([...row.cells].map(td => [td.dataset.label, td.innerText]))),
  ]);
  const charts = all(".js-plotly-plot").map(chart => [
    chart.layout.title.text.replaceAll("<br>", " "), Object.fromEntries(chart.data.map(line => [line.name, line.y])),
  ]);
  const box = element => element.getBoundingClientRect();
  const cut = all("p, td, dd, img, .gtitle, .legendtext").filter(element => {
    const own = box(element), around = box(element.closest(".js-plotly-plot") ?? root);
    return own.width && (own.left < around.left - 1 || own.right > around.right + 1 || own.top < around.top - 1);
  });
  const pictures = all("img.thumbnail").map(image => [image.naturalWidth, image.naturalHeight, box(image).width]);
  const pairs = all(".before-after tr:not(.headings)").map(row => [...row.cells].slice(1).map(td => box(td).top));
  frame.removeAttribute("src");  // `shown` refuses a page that loads another file.
  return {
    text: page.body.innerText, tables: Object.fromEntries(tables), charts: Object.fromEntries(charts),
    pictures, replies_side_by_side: pairs.every(tops => new Set(tops).size == 1), cut: cut.map(e => e.textContent),
    overflow: root.scrollWidth - root.clientWidth, images: page.querySelectorAll("img[onerror]").length,
  };
}));
</script>"""


def shown(page):
    """The document once its scripts have run, without them. No address can be reached."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is absent")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--allow-file-access-from-files"] * (page.name == "phone.html")
    flags += [f"--user-data-dir={Path('browser').absolute()}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dump = subprocess.run([chromium, *flags, "--dump-dom", page.absolute().as_uri()], capture_output=True, timeout=120)
    document = re.sub(r"<script.*?</script>", "", dump.stdout.decode(), flags=re.DOTALL)
    assert " · Etude</title>" in document
    assert not re.search(r"""<[^<>]*\s(src|href)="(?!data:)""", document)
    return document


def on_a_phone(*pages):
    """Each page's text, its tables by heading and its charts by title, at a width of 390 px, which it must fit."""
    Path("phone.html").write_text(PHONE.replace("PAGES", json.dumps([page.absolute().as_uri() for page in pages])))
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", shown(Path("phone.html")), re.DOTALL)[1]))
    assert [(page["overflow"], page["cut"], page["images"]) for page in seen] == [(0, [], 0)] * len(pages)
    return seen


def stored_run(name, metrics, **settings):
    """A copy of an earlier version's run, with other metrics and settings."""
    folder = RunFolder(Path(shutil.copytree(FIXTURE / "default", name)))
    manifest = folder.manifest()
    manifest["settings"] |= settings
    (folder.path / "manifest.json").write_text(json.dumps(manifest))
    folder.metrics.rewind(0)
    folder.metrics.append(metrics)
    return folder
