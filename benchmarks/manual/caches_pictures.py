"""Retention's pictures."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from manual.blocks import stored
from retention import plots
from specjax.io.figures import new_figure

HEADLINE_POOL = 5062  # Blocks.
_BLUE, _GREY, _PALE = "#1b6ca8", "#4b5563", "#9ca3af"


def retention_against_lru() -> Figure:
    cases = [case for case in stored("retention_pool")["cases"] if case["trace"] == "conversation"]
    sizes, ours, lru, belady = (
        [case[key] for case in cases]
        for key in ("capacity", "hit_rate", "lru_hit_rate", "belady_hit_rate")
    )
    figure, (panel,) = new_figure(height=3.2)
    panel.plot(sizes, belady, "--", color=_PALE, label="Belady's ceiling, which knows the future")
    panel.plot(sizes, ours, "o-", color=_BLUE, lw=2.2, ms=5, label="retention pool", zorder=3)
    panel.plot(sizes, lru, "o-", color=_GREY, ms=4, label="LRU")
    panel.fill_between(sizes, lru, ours, color=_BLUE, alpha=0.12, lw=0)
    at = sizes.index(HEADLINE_POOL)
    for rate, colour, offset in ((ours[at], _BLUE, (-30, 7)), (lru[at], _GREY, (4, -13))):
        point = HEADLINE_POOL, rate
        panel.annotate(f"{rate:.1%}", point, offset, textcoords="offset points", color=colour)
    panel.set(xscale="log", ylim=(0, None), ylabel="Hit rate on held-out time")
    panel.set_xlabel("Size of the KV cache pool, in blocks of 512 tokens")
    panel.set_title("Prefix-cache hits on the Mooncake conversation trace", loc="left", size=11)
    ticks = [size for size in (2000, 5000, 10_000, 20_000, 50_000) if sizes[0] <= size <= sizes[-1]]
    panel.set_xticks(ticks, [f"{size:,}" for size in ticks])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.legend(loc="lower right", edgecolor="none", framealpha=1)
    return figure


def retention_curves() -> Figure:
    return plots.hits_against_memory(stored("retention_paper")["curves"])
