"""All of the server but HTTP: the models loaded, and every program compiled."""

import threading

from specjax.decode.requests import Request
from specjax.decode.scheduler import Scheduler
from specjax.formats.drafter import default_drafter, load_drafter
from specjax.io.errors import require
from specjax.serve.engine import Engine
from specjax.serve.jobs import JobReader
from specjax.serve.metrics import Metrics
from specjax.serve.request_log import RequestLog
from specjax.serve.settings import USUAL_CONTEXT, ServerOptions
from specjax.settings import Decoding, Sampling


def _rehearse(scheduler: Scheduler) -> None:
    """Takes the paths that requests take, so that none of them waits for a compilation."""
    for sampling in (Sampling(), Sampling(1)):
        request = Request(0, [0], Decoding(scheduler.runner.max_length - 1, sampling), ())
        scheduler.add(request)
        scheduler.step()
        scheduler.step(1)
        scheduler.abort(request)


class Service:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.log = RequestLog(options.request_log) if options.request_log else None
        self.target = target = options.model.load()
        self.context = options.max_model_len or min(target.context, USUAL_CONTEXT)
        require(
            self.context <= target.context,
            f"--max_model_len is {self.context}, but the context of {target.identity.name} holds "
            f"{target.context} tokens.",
        )
        given = options.model.target
        names = [target.identity.name, *([given] if isinstance(given, str) else [])]
        names = [options.served_model] if options.served_model else names
        room = options.concurrency + options.limits.max_queue
        self.reader = JobReader(target, names, self.context, room)
        target.chat.encode("Hi")  # The tokenizer and its template load at first use.
        self.drafter_name = options.speculation.drafter or default_drafter(target)
        self.metrics, self._loading = Metrics(names[0]), threading.Lock()
        self.engine = Engine(self._scheduler(), self.metrics, room)

    def reload(self) -> None:
        """Reads the drafter again, while the old one serves. If that raises, nothing changes."""
        with self._loading:
            self.engine.replace(self._scheduler())

    def _scheduler(self) -> Scheduler:
        scheduler = Scheduler(
            self.target,
            load_drafter(self.drafter_name, self.target),
            Decoding(self.context - 1),
            longest_prompt=1,
            budget=self.options.speculation.budget,
            concurrency=self.options.concurrency,
        )
        _rehearse(scheduler)
        self.metrics.show_budget(scheduler.budget)
        return scheduler
