import html
import json
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clusterrun import api
from clusterrun.cli.report.charts import round_ticks, thinned
from clusterrun.cli.report.page import render_report
from clusterrun.runs.live.progress import Progress, write_progress
from tests.cli.stage import hanging_job, paper_run

MARKUP = "</pre><script>document.title='run'</script><img src=x>"

# The report forbids scripts, so the measuring is done from a page around it.
INSPECTOR = """<iframe src="page.html" style="width: %dpx; height: 4000px; border: 0"></iframe><pre id="found"></pre>
<script>
onload = () => {
  const view = frames[0], page = view.document, all = selector => [...page.querySelectorAll(selector)];
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ground = node => {
    const colour = view.getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : light(colour);
  };
  const contrast = node => Math.exp(Math.abs(Math.log(light(view.getComputedStyle(node).color) / ground(node))));
  const written = all("body *").filter(node => [...node.childNodes].some(c => c.nodeType === 3 && c.data.trim()));
  found.textContent = JSON.stringify({
    title: page.title,
    foreign: all("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
    log: all("pre.log").map(node => node.textContent).join(),
    bars: all(".track a").map(node => node.getBoundingClientRect().left),
    charts: all("figure").map(node => [node.querySelector("b").textContent, node.querySelectorAll(".mark").length]),
    widestLine: Math.max(...all("polyline").map(node => node.getBoundingClientRect().width)),
    stacks: all("article summary").map(node => node.textContent),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    dark: ground(page.body) < 0.2,
    leastContrast: Math.min(...written.map(contrast)),
  });
};
</script>"""


@pytest.fixture
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser")
    if not found:
        in_ci = os.environ.get("CI", "").lower() == "true"
        (pytest.fail if in_ci else pytest.skip)("needs Chromium: sudo apt-get install chromium")
    return found


def inspect(chromium, folder, *, dark, width):
    (folder / "inspector.html").write_text(INSPECTOR % width)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += f" --blink-settings=preferredColorScheme={int(not dark)}" + " --no-sandbox" * (os.geteuid() == 0)
    argv = [
        chromium,
        *flags.split(),
        f"--user-data-dir={folder / f'profile-{dark}'}",
        (folder / "inspector.html").as_uri(),
    ]
    dom = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))


def test_the_report_of_a_recovery_in_a_browser(user, chromium):
    run = user.submit(local=True, **hanging_job("--steps", 70, "--say", MARKUP))
    status = run.finish("completed")
    user.cli("report", run.path, "--output", "page.html")
    for dark, width in ((False, 1100), (True, 400)):
        page = inspect(chromium, user.folder, dark=dark, width=width)
        assert page["title"] == f"{status['id']}: completed"
        assert page["foreign"] == 0
        assert MARKUP in page["log"]
        first, second = page["bars"]
        assert first < second
        assert page["charts"] == [["Step time", 1], ["loss", 1], ["Memory of the largest rank", 1]]
        assert page["widestLine"] > 10
        assert "rank 0: inside a step" in page["stacks"]
        assert not page["overflows"]
        assert page["dark"] == dark
        assert page["leastContrast"] >= 4.5


def test_gpu_hours_and_a_loss_that_is_not_a_number(tmp_path):
    run = paper_run(tmp_path, "paper-a", gpus=8, steps=1, metrics={"<b>loss": 2.0})
    write_progress(run.attempt(1), Progress(0, 5400, steps=9, metrics={"<b>loss": "nan"}), keep=True)
    page = render_report(api.recorded(run.path)[0])
    assert "<dt>GPU-hours used</dt><dd>12</dd>" in page
    assert "&lt;b&gt;loss" in page
    assert not re.search(r'points="[^"]*nan', page)


def test_a_run_that_never_started_has_a_report(user):
    run = user.submit(local=True, command="true", setup="false")
    run.finish("failed")
    user.cli("report", run.path, "-o", "pages/page.html")
    assert "setup failed" in (user.folder / "pages/page.html").read_text()
    assert "Can't write" in user.cli("report", run.path, "-o", "pages/page.html/x", expect=2).stderr


@given(st.lists(st.floats(-1e40, 1e40), min_size=2, max_size=2).map(sorted))
def test_ticks_enclose_any_values(ends):
    ticks, slack = round_ticks(*ends), max(map(abs, ends)) * 1e-9 + 1e-280
    assert 2 <= len(ticks) <= 7
    assert ticks[0] - slack <= ends[0] <= ends[1] <= ticks[-1] + slack
    assert ticks[0] < ticks[-1]


def test_thinning_keeps_a_spike():
    points = thinned([(x, 99.0 if x == 4321 else 1.0) for x in range(10_000)], width=100)
    assert len(points) < 110
    assert (4321, 99.0) in points
