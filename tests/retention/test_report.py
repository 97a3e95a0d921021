"""From each real log to the page, and the page in a browser."""

import html

import pytest

from tests.browser import look_at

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
