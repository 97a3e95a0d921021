import pytest

from specjax.data.prompts import Prompt, read_prompts
from specjax.study import protocol

TEMPLATE = "You are the help desk of a shop for garden tools, and you answer briefly and politely. "
STORY = "a farmer has twelve goats and sells five of them at the market on a rainy day"
STEPS = "\nPlease reason step by step, and put your final answer within \\boxed{}."


def prompt(text, task="mine"):
    return Prompt([{"role": "user", "content": text}], task, "here")


@pytest.mark.parametrize(
    ("text", "overlaps"),
    [
        ("hello,  THERE!", True),
        ("Hello there, my friend", False),
        (f"Yesterday {STORY[2:-4].upper()}.", True),
        (STORY.replace("five", "six"), False),
        ("Now name the seven colours of light, please.", True),
        (TEMPLATE + "Do you sell hats?", False),
        (f"How many are left?{STEPS}", False),
    ],
)
def test_overlap_is_a_whole_prompt_or_thirteen_words_outside_a_template(text, overlaps):
    tests = [
        "Hello there",
        f"{STORY}. How many are left?{STEPS}",
        "Name the seven colours of light",
    ]
    tests += [TEMPLATE + "Is it open?", TEMPLATE + "Where is it?"]
    assert protocol.Overlap([*map(prompt, tests)])(text) == overlaps


def test_the_ten_benchmarks_have_the_papers_sizes(reference_data):
    names = [name for group in protocol.GROUPS.values() for name in group]
    folder = str(reference_data("benchmarks"))
    tasks = protocol.by_task([p for name in names for p in read_prompts(name, folder)], None)
    assert [*map(len, tasks.values())] == [1319, 500, 164, 257, 700, 30, 300, 80, 80, 500]
    mix = protocol.specmix(tasks)
    assert len(mix) == 3331 - 420  # Our Alpaca has 80 rows, not 500.
    assert mix == protocol.specmix(tasks) and len({p.task for p in mix[:50]}) > 5
    assert list(protocol.pools(names))[:4] == ["all", "low entropy", "high entropy", "gsm8k"]


def test_a_users_label_does_not_hide_a_pool():
    tasks = protocol.by_task([prompt("a", "all"), prompt("b", "all"), prompt("c")], 1)
    assert {task: len(own) for task, own in tasks.items()} == {"all (task)": 1, "mine": 1}
