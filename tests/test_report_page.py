"""The page, as a browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

import torch_autosched as tas

MARKUP = "</pre></td><img src=x onerror=document.title='ran'><script>document.title='ran'</script>\"&amp;"
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
all("details").forEach(details => details.open = true);
document.body.textContent = JSON.stringify({
  title: document.title, text: document.body.innerText, foreign: all("img, link, iframe, [src]").length,
  scripts: all("script").length, overflow: document.documentElement.scrollWidth - innerWidth,
  bars: all(".bar").map(bar => bar.getBoundingClientRect().width),
  charts: all("svg").map(svg => [svg.getAttribute("aria-label"), svg.querySelectorAll("circle").length]),
  clipped: all("svg circle, svg text").filter(mark => {
    const a = mark.getBoundingClientRect(), b = mark.closest("svg").getBoundingClientRect();
    return a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
  }).length,
  dead: all("a").filter(link => !document.querySelector(link.hash)).length,
});
</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def function(x, weight):
        return (x @ weight).relu().sort().values

    database = tmp_path_factory.mktemp("report") / "measurements.sqlite"
    args = torch.randn(64, 96), torch.randn(96, 128)
    found = tas.optimize(function, args, trials=13, early_stop=False, database=database).report
    found.fallbacks[MARKUP, MARKUP] = 2
    found.tasks = {key: replace(row, ops=[MARKUP], hardware=MARKUP) for key, row in found.tasks.items()}
    return found


@pytest.mark.slow
@pytest.mark.parametrize("width", [1200, 500])
def test_in_chromium(report, tmp_path, width):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium")
    report.save(page := tmp_path / "report.html")
    page.write_text(page.read_text() + PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += f" --disable-component-update --window-size={width},900 --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))

    (task,) = report.to_dict()["tasks"]
    assert (seen["title"], seen["scripts"], seen["foreign"], seen["dead"]) == ("Tuning report", 1, 0, 0)
    assert seen["overflow"] <= 0 and seen["clipped"] == 0 and len(seen["bars"]) == 4 and min(seen["bars"]) > 0
    assert [(label.split()[0], count) for label, count in seen["charts"]] == [("Tuning", 13), ("Predicted", 12)]
    for text in (task["name"], task["trace"], "void entry(", "aten.sort", "no definition", f"measured on {MARKUP}"):
        assert text in seen["text"]


def test_a_notebook_gets_the_same_page_in_a_frame(report, tmp_path):
    report.save(tmp_path / "report.html")
    (framed,) = re.findall(r'^<iframe sandbox srcdoc="([^"<>]*)"', report._repr_html_())
    assert html.unescape(framed) == (tmp_path / "report.html").read_text()


def test_interpreter_times_are_labelled_and_an_empty_report_saves(tmp_path, database):
    tas.optimize(torch.sin, (torch.randn(64),), target="interpreter", trials=2, database=database).report.save(
        tmp_path / "a.html"
    )
    text = html.unescape((tmp_path / "a.html").read_text())
    assert "not a GPU's" in text and "measured on" not in text and "Triton source" in text
    tas.Report().save(tmp_path / "empty.html")
    assert "No fallback" in (tmp_path / "empty.html").read_text()
