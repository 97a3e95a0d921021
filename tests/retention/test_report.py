"""From each real log to the page, and the page in a browser."""

import html

import pytest

from tests.browser import look_at
from tests.retention.solve.test_pool import agents

LOGS = {
    "mooncake/conversation_trace.jsonl": ("mooncake", 12_031, 276_491),
    "mooncake/synthetic_trace.jsonl": ("mooncake", 3993, 117_888),
    "dynamo/mooncake_trace_1000.jsonl": ("mooncake", 1000, 18_689),
    "dynamo/pi_request_trace.jsonl.gz": ("dynamo", 17, 4148),
    "ragpulse/0_trace.jsonl": ("ragpulse", 7106, 71_583),
    "weka/weka_first100.tar.xz": ("weka", 5571, 11_484_654),
}
SECTIONS = ["recommendation", "frontier", "timeouts", "occupancy", "ages", "evidence"]

QUESTIONS = """
    groups: all('#timeouts td:first-child').map(cell => cell.textContent),
    bars: all('.bar').map(bar => bar.offsetWidth),
"""


@pytest.mark.slow
@pytest.mark.parametrize("log", LOGS)
def test_each_real_log_becomes_a_page(reference_data, command, tmp_path, log):
    page = tmp_path / "page.html"
    result = command.json(
        "report", f"--trace={reference_data(f'traces/{log}')}", f"--output={page}"
    )
    assert tuple(result["trace"][key] for key in ("format", "requests", "lookups")) == LOGS[log]
    text = page.read_text()
    assert result["advice"][0] in html.unescape(text)
    assert text.count("<svg") == 3


def test_a_log_with_no_reuse_still_has_a_page(command, jsonl, tmp_path):
    log = jsonl({"time_s": time, "ids": [time]} for time in range(20))
    result = command.json("report", f"--trace={log}", f"--output={tmp_path / 'page.html'}")
    assert (result["recommendation"], result["timeouts"]) == ("nothing", [0])


@pytest.mark.parametrize("verb", ["report", "pool"])
def test_a_pools_page_opens_with_the_decision(command, jsonl, tmp_path, verb):
    page, curve = tmp_path / "page.html", tmp_path / "curve.csv"
    curve.write_text("tokens,ttft_ms\n1,10\n10,20\n100,120\n")
    flags = [f"--trace={jsonl(agents())}", "--capacity=10", f"--block_bytes={2**30}"]
    flags += [f"--prefill_curve={curve}", "--prefill_cost=900", "--memory_cost=0.01"]
    flags += [f"--report={page}"] if verb == "pool" else [f"--output={page}", "--grouping=global"]
    found = command.json(verb, *flags)
    options = found.get("eviction", found)["options"]
    saved = options["lru"]["monthly_cost"]["total"] - options["policy"]["monthly_cost"]["total"]
    seen = look_at(page, "top: all('h1, .tiles b, .caveat').map(own => own.textContent),")
    headline, hit_rate, _, _, saving, caveat = seen["top"]
    assert headline == "Evict by the index of expected hits in the pool of 10 GiB."
    assert (hit_rate, saving) == (f"{options['policy']['hit_rate']:.1%}", f"{saved:,.0f}")
    assert "no queueing" in caveat and seen["sections"][1] == "pool"
    assert "Your pool" in page.read_text()


def test_page_in_a_browser(command, jsonl, tmp_path):
    label = "<img src=x onerror=alert(1)> $x^$ {{ 7*7 }}"
    log = jsonl(
        {"time_s": time, "ids": [time if time % 2 else -1], "tenant": "once" if time % 2 else label}
        for time in range(300)
    )
    command.text(
        "report", f"--trace={log}", "--grouping=label", f"--output={tmp_path / 'page.html'}"
    )
    seen = look_at(tmp_path / "page.html", QUESTIONS)
    assert seen["sections"] == SECTIONS
    assert len(seen["charts"]) == 3 and min(seen["charts"]) > 100
    assert seen["groups"] == [f"tenant {label}", "tenant once", "any other tenant"]
    assert seen["bars"][0] > seen["bars"][1] == 0
