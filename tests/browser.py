"""Opens a page in headless Chromium, in a frame of a phone's width."""

import html
import json
import os
import re
import subprocess

from tests.retention.installed import find_program

PROBE = """<iframe src="%s" width="400" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  const heights = [1200, 400].map(width => (this.width = width, page.body.scrollHeight));
  const first = [400, 1200].map(width => (this.width = width, all('header')[0].offsetHeight));
  this.width = 400;
  const cut = all('header .scroll').map(table => table.scrollWidth - table.clientWidth);
  all('details').forEach(element => element.open = true);
  document.body.textContent = JSON.stringify({
    folded_heights: heights,
    first_screen: {400: first[0], 1200: first[1]},
    cut_from_first_screen: Math.max(0, ...cut),
    sections: all('header, section').map(element => element.id),
    charts: all('svg').map(svg => svg.getBoundingClientRect().height),
    foreign: all('script, img, link').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    %s
  })"></iframe>"""


def look_at(page, questions):
    """Checks that the page stands alone and fits. `questions` are more members for the answer."""
    browser = find_program("chromium", "chromium-browser", "google-chrome")
    assert not re.search(r"""(src|href)=["'](?!#)""", page.read_text())
    probe = page.with_name("probe.html")
    probe.write_text(PROBE % (page.name, questions))
    flags = [
        "--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--disable-quic", "--dump-dom",
        "--allow-file-access-from-files", f"--user-data-dir={page.with_name('browser')}",
    ]  # fmt: skip
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    shown = subprocess.run(
        [browser, *flags, probe.as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout, re.S)[1]))
    assert (seen["foreign"], seen["overflow"]) == (0, 0)
    return seen
