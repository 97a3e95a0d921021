"""What a user can ask for. Each field is a flag of the command and a keyword of the library."""

import dataclasses
import typing
from fractions import Fraction
from typing import Any, Literal

from retention.eviction.table import EvictionKind
from retention.quantities import Number, exact, microseconds
from specjax.io.errors import require
from specjax.io.files import PathLike
from specjax.io.options import option

Kind = Literal["global", "group", "depth", "group_depth", "history", "label"]
Policy = Literal["unrestricted", "ordered"]
Solver = Literal["mincut", "highs"]
EngineName = Literal["tensorrt_llm", "mooncake", "lmcache", "vllm", "sglang"]
Eviction = Literal["lru", "fifo"]
Routing = Literal["round_robin", "sticky", "prefix_aware"]
TimeUnit = Literal["s", "ms", "us", "ns"]
FormatName = Literal[
    "mooncake",
    "bailian",
    "lmcache",
    "dynamo",
    "weka",
    "ragpulse",
    "prefixsim",
    "plugin",
    "blocks",
    "requests",
]

DEFAULT_PRICE = Fraction(1, 1000)
_MOST_REPLICAS = 1024


@dataclasses.dataclass(frozen=True)
class _Checked:
    """Refuses an unknown choice and a negative or non-finite number, whichever field holds it."""

    def __post_init__(self) -> None:
        for name, hint in typing.get_type_hints(type(self)).items():
            value, kinds = getattr(self, name), (hint, *typing.get_args(hint))
            if value is None:
                continue
            if float in kinds or int in kinds:
                exact(value, f"--{name}")
            for kind in kinds:
                if typing.get_origin(kind) is Literal:
                    choices = typing.get_args(kind)
                    require(value in choices, f"--{name} should be one of {', '.join(choices)}.")

    def _positive(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) != 0, f"--{name} should be more than zero.")

    def _given(self, *names: str) -> list[str]:
        return [f"--{name}" for name in names if getattr(self, name) is not None]


@dataclasses.dataclass(frozen=True)
class Reading(_Checked):
    """How to read a log. Whatever is left unset is inferred from the log, and shown."""

    format: FormatName | None = option(None, "The log's format. Detected from its content.")
    time_unit: TimeUnit | None = option(None, "The unit of the log's times.")
    origin: Literal["zero", "first"] | None = option(
        None, "When the log starts: at time zero, or at its first arrival (as Unix times do)."
    )
    block_size: int | None = option(None, "Tokens in a block.")
    ids: Literal["prefix", "content"] | None = option(
        None, "Whether an id names the whole prefix, or only its block's content (then chained)."
    )
    time_column: str | None = option(None, "The column or key that holds the arrival time.")
    ids_column: str | None = option(None, "The column or key that holds the block ids.")
    label: str | None = option(None, "The column to group by. Tenant, model and type are known.")
    where: tuple[str, ...] = option((), "Keep only the rows that match, as in model=llama-3.")
    mixed_models: bool = option(False, "Accept several models. They share memory, not blocks.")
    skip_bad_lines: bool = option(False, "Skip and count the lines that cannot be read.")
    session_gap: float | None = option(
        None, "Seconds between the starts of sessions that share no clock. Unset, they are spread."
    )
    model: str | None = option(None, "A hub id, folder or config.json. Sizes the KV cache.")
    tokenizer: str | None = option(None, "The tokenizer for logs of text, if not that of --model.")
    kv_bits: int | None = option(None, "Bits in a value of the KV cache: 8 for FP8. Unset, 16.")
    block_bytes: int | None = option(None, "Bytes in a block, in place of --model.")
    reward: Literal["blocks", "tokens", "depth"] = option(
        "blocks",
        "What a hit is worth: one; its share of a full block's tokens, which also weighs its "
        "storage; or more the deeper it lies.",
    )
    reward_doubling: int = option(
        32768, "With --reward=depth, the position, in tokens, at which a hit is worth two."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("block_size", "kv_bits", "block_bytes", "reward_doubling")
        for condition in self.where:
            require("=" in condition, f"--where takes column=value; got {condition!r}.")


@dataclasses.dataclass(frozen=True)
class Goal(_Checked):
    """What to aim for: a price, or one thing from which a price follows."""

    price: Number | None = option(
        None,
        "λ: the hits that holding one block for one second must earn. Unset, 0.001, or with a "
        "--capacity, the price that suits the pool.",
    )
    memory_gib: float | None = option(None, "A budget of mean memory, in GiB.")
    mean_blocks: float | None = option(None, "A budget of mean memory, in blocks.")
    hit_rate: float | None = option(None, "The share of lookups to hit, with the least memory.")
    memory_cost: float | None = option(None, "What a GiB costs for an hour. Needs --prefill_cost.")
    prefill_cost: float | None = option(None, "What a million prefilled tokens cost.")
    time_limit: float = option(20.0, "Seconds that HiGHS may spend on an integer programme.")

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self._given("price", "memory_gib", "mean_blocks", "hit_rate", "memory_cost")
        require(len(given) <= 1, f"{' and '.join(given)} each set the price. Give one of them.")
        self._check_costs()
        self._positive("prefill_cost", "time_limit")
        require((self.hit_rate or 0) <= 1, "--hit_rate is a share: write 0.3 for 30%.")
        if self.price is not None:
            exact(self.price, "--price")

    def _check_costs(self) -> None:
        require(
            len(self._given("memory_cost", "prefill_cost")) != 1,
            "--memory_cost and --prefill_cost set the price together. Give both.",
        )

    @property
    def is_stated(self) -> bool:
        return bool(self._given("price", "memory_gib", "mean_blocks", "hit_rate", "memory_cost"))


@dataclasses.dataclass(frozen=True)
class Family(_Checked):
    """The profiles to choose among."""

    grouping: Kind | None = option(
        None, "Which blocks share a timeout (TTL). Unset, one is chosen."
    )
    policy: Policy | None = option(
        None, "Whether a block may outlive its predecessor (unrestricted) or not (ordered)."
    )
    timeouts: Literal["grid", "wide", "exact"] | None = option(
        None,
        "The timeouts to consider: the paper's grid, up to 900 s; a grid that reaches the log's "
        "reuse ages (the default); or every non-negative time.",
    )
    grid: tuple[Number, ...] = option((), "Your own grid of timeouts, in seconds.")
    forget_after: float | None = option(
        None, "Idle seconds that erase a block's history. Unset, an hour; in long logs, a day."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.grid and self.timeouts in ("wide", "exact")),
            f"--grid and --timeouts={self.timeouts} each list the timeouts. Give one of them.",
        )
        for timeout in self.grid:
            microseconds(timeout, "--grid")


@dataclasses.dataclass(frozen=True)
class Sizing(_Checked):
    """How to cut a log into windows, and the size of the cache in which to replay them."""

    split: str | tuple[Number, ...] | None = option(
        None,
        "Percentages of time for training, validation and test, or none. Unset, 40,20,40, moved "
        "to whole days in a log of five days or more.",
    )
    capacity: int | None = option(None, "The size of a fixed pool of KV cache, in blocks.")
    capacity_gib: float | None = option(None, "The size of a fixed pool of KV cache, in GiB.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("capacity", "capacity_gib")
        given = self._given("capacity", "capacity_gib")
        require(len(given) <= 1, "Give --capacity or --capacity_gib, not both.")


@dataclasses.dataclass(frozen=True)
class Evaluation(Sizing):
    warm: bool = option(False, "Let earlier traffic fill the cache before a held-out window.")


@dataclasses.dataclass(frozen=True)
class Fleet(_Checked):
    """The caches among which a load balancer deals the log's requests."""

    replicas: int = option(1, "How many caches share the traffic. A capacity is that of each.")
    routing: Routing = option("round_robin", "How requests are dealt out to --replicas.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.replicas <= _MOST_REPLICAS, f"--replicas should be 1 to {_MOST_REPLICAS}.")
        require(self.replicas > 1 or self.routing == Fleet.routing, "--routing needs --replicas.")


@dataclasses.dataclass(frozen=True)
class Timing(_Checked):
    prefill_curve: PathLike | None = option(
        None, "A table of prompt_tokens and ttft_ms with no hits. Gives each option's TTFT."
    )


@dataclasses.dataclass(frozen=True)
class PoolSettings(Timing, Fleet, Sizing):
    """Everything that `optimize_pool` takes."""

    evict_by: EvictionKind | None = option(None, "The policy. Unset, one is chosen by replay.")
    truncate: bool = option(False, "Accept requests longer than the pool. Their tails miss.")
    forget_after: float | None = option(
        None, "Idle seconds that erase a block's history. Unset, an hour; in long logs, a day."
    )
    prefill_cost: float | None = option(None, "What a million prefilled tokens cost.")
    memory_cost: float | None = option(None, "What a GiB costs for an hour. Needs --prefill_cost.")
    seed: int | None = option(0, "Seeds the bootstrap.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("prefill_cost")
        require(
            self.memory_cost is None or self.prefill_cost is not None,
            "--memory_cost is weighed against --prefill_cost. Give that too.",
        )
        require(
            bool(self._given("capacity", "capacity_gib")),
            "Give the pool's size, with --capacity (blocks) or --capacity_gib.",
        )


@dataclasses.dataclass(frozen=True)
class Settings(Timing, Evaluation, Family, Goal):
    """Everything that `optimize` takes."""

    solver: Solver = option("mincut", "A minimum cut, or a CVXPY programme solved by HiGHS.")
    refit: bool | None = option(
        None, "Fit on all the time before the test window. Unset, only if no --grouping is given."
    )
    shrink: float | None = option(
        None,
        "Fit each group as if it also held this share of all traffic. Unset, 0.01 for a family, "
        "depth or label that is chosen for you, and otherwise 0.",
    )
    margin: float = option(0.0, "Lengthen every fitted timeout by this share.")
    refit_every: float | None = option(
        None, "Also replay the test window with the timeouts refitted every so many seconds."
    )
    seed: int | None = option(0, "Seeds the bootstrap.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("refit_every")
        require(
            not (self.shrink and self.timeouts == "exact"),
            "--shrink pools the groups on one grid. Leave out --timeouts=exact.",
        )

    @property
    def is_papers(self) -> bool:
        """Whether this spells out the paper's problem, which is then solved to the letter."""
        return None not in (self.grouping, self.policy, self.timeouts)


@dataclasses.dataclass(frozen=True)
class TierSettings(Settings):
    """Everything that `optimize_tiers` takes. `price` and `memory_cost` describe a single tier."""

    prices: tuple[Number, ...] = option((), "λ for each tier, fastest first.")
    memory_costs: tuple[Number, ...] = option(
        (), "In place of --prices, what a GiB of each tier costs for an hour. Needs --prefill_cost."
    )
    rewards: tuple[Number, ...] = option(
        (), "The share of a block's prefill that a hit in each tier saves, fastest first."
    )
    capacity: int | None = option(None, "Not for tiers: use `retention pool`.")
    capacity_gib: float | None = option(None, "Not for tiers: use `retention pool`.")
    memory_gib: float | None = option(None, "Not for tiers: use `retention optimize`.")
    mean_blocks: float | None = option(None, "Not for tiers: use `retention optimize`.")
    hit_rate: float | None = option(None, "Not for tiers: use `retention optimize`.")
    refit_every: float | None = option(None, "Not for tiers: use `retention optimize`.")
    price: Number | None = option(None, "In place of --prices, λ for a single tier.")

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = self._given("capacity", "capacity_gib", "memory_gib", "mean_blocks", "hit_rate")
        require(
            not limits,
            f"Tiers are sized by their prices, and cannot also meet {' and '.join(limits)}. Give "
            "--prices or --memory_costs. For one pool of a fixed size, use `retention pool`.",
        )
        require(self.refit_every is None, "--refit_every is for one tier: use `optimize`.")
        lists = [f"--{name}" for name in ("prices", "memory_costs") if getattr(self, name)]
        given = [*lists, *self._given("price", "memory_cost")]
        require(len(given) <= 1, f"{' and '.join(given)} each set the prices. Give one of them.")
        require(
            bool(given),
            "Give --prices or --memory_costs, and --rewards, with one value for each tier, fastest "
            "first, as in --prices=0.01,0.001,0.0001 --rewards=1,0.9,0.6.",
        )
        tiers = len([exact(price, given[0]) for price in self.prices or self.memory_costs]) or 1
        rewards = [exact(reward, "--rewards") for reward in self.rewards]
        require(
            len(rewards) == tiers or (tiers, rewards) == (1, []),
            f"--rewards needs one value for each tier: it has {len(rewards)}, and {given[0]} has "
            f"{tiers}.",
        )
        require(
            rewards == sorted(rewards, reverse=True),
            f"--rewards={','.join(map(str, self.rewards))} rise with the tier. List the fastest "
            "tier first: a hit in a slower one cannot be worth more.",
        )
        in_prefill = self._given("prefill_cost", "prefill_curve")
        require(
            not in_prefill or max(rewards, default=1) <= 1,
            f"With {' and '.join(in_prefill)}, --rewards are shares of a block's prefill, so at "
            "most 1.",
        )

    def _check_costs(self) -> None:
        require(
            self.prefill_cost is not None or not (self.memory_costs or self._given("memory_cost")),
            "The costs of memory set the prices together with --prefill_cost. Give that too.",
        )


@dataclasses.dataclass(frozen=True)
class FrontierSettings(Family):
    """Everything that `tabulate_frontiers` takes."""

    memory_gib: float | None = option(None, "A budget of mean memory, in GiB.")
    mean_blocks: float | None = option(None, "A budget of mean memory, in blocks.")
    hit_rate: float | None = option(None, "The share of lookups to hit, with the least memory.")
    time_limit: float = option(Goal.time_limit, "Seconds that HiGHS may spend on the goal.")
    split: str | tuple[Number, ...] | None = option(
        None, "Percentages for training, validation and test, or none."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.goal()

    def goal(self) -> Goal:
        return Goal(
            memory_gib=self.memory_gib,
            mean_blocks=self.mean_blocks,
            hit_rate=self.hit_rate,
            time_limit=self.time_limit,
        )


@dataclasses.dataclass(frozen=True)
class ReplaySettings(Fleet, Evaluation):
    """Everything that `replay_windows` takes."""

    timeout: Number | None = option(None, "One timeout (TTL) for all blocks, in seconds.")
    eviction: Eviction | None = option(None, "What makes room at --capacity. Unset, lru.")
    tails_first: bool = option(True, "Evict a request's last blocks first, as engines do.")
    price: Number | None = option(None, "The λ for utility. Unset, the profile's, or 0.001.")

    def __post_init__(self) -> None:
        super().__post_init__()
        bounded = self._given("capacity", "capacity_gib")
        require(bool(bounded or not self.eviction), "--eviction needs a --capacity.")


@dataclasses.dataclass(frozen=True)
class Reproducing:
    """Everything that `reproduce_paper` takes."""

    traces: str | None = option(None, "A folder with NAME_trace.jsonl files. Nothing is fetched.")
    output: str = option("runs/retention_benchmark", "The folder for the CSV files and the plot.")


def as_flags(settings: Any) -> dict[str, Any]:
    """The fields of `settings` for JSON. Lists and exact numbers become a flag's text."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return ",".join(map(str, value))
        return value if value is None or isinstance(value, str | int | float) else str(value)

    return {name: plain(value) for name, value in vars(settings).items()}
