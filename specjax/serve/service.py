"""All of the server but HTTP: the models loaded, and every program compiled."""

import threading
from collections.abc import Callable

from specjax.decode.adaptive import AdaptiveBudget
from specjax.decode.pool import Eviction, Paging
from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.drafters.interface import Drafter
from specjax.formats.drafter import default_drafter, load_drafter
from specjax.serve.engine import Engine
from specjax.serve.jobs import JobReader
from specjax.serve.metrics import Metrics
from specjax.serve.pricing import measure_budget
from specjax.serve.request_log import RequestLog
from specjax.serve.settings import ServerOptions
from specjax.serve.sizing import choose_sizes
from specjax.settings import Decoding

_REHEARSED_TOKENS = 40  # More than a page.
# Makes a policy of eviction for a pool of so many pages, and the model of this name.
EvictionMaker = Callable[[int, str], Eviction]


def _rehearse(scheduler: Scheduler, context: int) -> None:
    """Takes the paths that requests take, so that none of them waits for a compilation."""
    scheduler.warm_up()
    prompt = [0] * min(_REHEARSED_TOKENS, context - 1)
    for _ in range(2):  # The second finds its prefix cached.
        request = Request(0, prompt, Decoding(context - len(prompt)), ())
        scheduler.add(request)
        while not scheduler.step(1):
            pass
        scheduler.step(1)
        scheduler.abort(request)


class Service:
    def __init__(self, options: ServerOptions, eviction: EvictionMaker | None = None) -> None:
        self.options, self._eviction = options, eviction
        self.log = RequestLog(options.request_log) if options.request_log else None
        self.target = target = options.model.load()
        self.drafter_name = options.speculation.drafter or default_drafter(target)
        drafter = self._drafter()
        self.sizes = choose_sizes(options, target, drafter)
        given = options.model.target
        names = [target.identity.name, *([given] if isinstance(given, str) else [])]
        names = [options.served_model] if options.served_model else names
        room = options.concurrency + options.limits.max_queue
        self.reader = JobReader(target, names, self.sizes.context, room)
        self.metrics, self._loading = Metrics(names[0]), threading.Lock()
        self.engine = Engine(self._scheduler(drafter), self.metrics, room)

    def reload(self) -> None:
        """Reads the drafter again, while the old one serves. If that raises, nothing changes."""
        with self._loading:
            self.engine.replace(self._scheduler(self._drafter()))

    def _drafter(self) -> Drafter:
        drafter = load_drafter(self.drafter_name, self.target)
        drafter.remembers |= drafter.looks_up and self.options.suffix
        return drafter

    def _scheduler(self, drafter: Drafter) -> Scheduler:
        options, (context, pages, _) = self.options, self.sizes
        page_size, name = options.cache.page_size, self.reader.names[0]
        eviction = self._eviction(pages, name) if self._eviction else None

        def make(
            budget: int | AdaptiveBudget | None, eviction: Eviction | None = None
        ) -> Scheduler:
            return Scheduler(
                self.target,
                drafter,
                Decoding(context - 1),
                longest_prompt=1,
                budget=budget,
                concurrency=options.concurrency,
                paging=Paging(pages, page_size, eviction),
                interactive=True,
            )

        budget: int | AdaptiveBudget | None = options.speculation.budget
        first = make(budget)
        if budget is None and drafter.budget > 1:
            budget = measure_budget(first)
        # The rehearsal is in another, so that it leaves no trace in the cache or in its policy.
        understudy, scheduler = make(budget), make(budget, eviction)
        understudy.take_over(first)
        _rehearse(understudy, context)
        scheduler.take_over(understudy)
        self.metrics.show_budget(scheduler.budget)
        return scheduler
