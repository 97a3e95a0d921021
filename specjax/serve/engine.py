"""The one thread that steps the scheduler. Other threads hand it requests, and never wait."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specjax.decode.requests import Answer, Request, Update
from specjax.decode.scheduler import Scheduler
from specjax.serve.errors import ApiError
from specjax.serve.metrics import Metrics, Timer

Listener = Callable[[Update], None]  # It is called in the engine's thread, so it must not block.
# A step is two rounds, which halves the host's work, unless a round takes this long. New arrivals
# and pieces of text wait for its end.
_SLOW_ROUND_SECONDS = 0.05
_logger = logging.getLogger(__name__)


class _Ticket(NamedTuple):
    scheduler: Scheduler
    listener: Listener
    timer: Timer


class Engine:
    """Every request that is submitted gets a last update, which has its answer."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, room: int) -> None:
        """`room` is for requests that run and that wait, together."""
        self._schedulers = [scheduler]  # The last takes new requests. Others finish theirs.
        self._metrics, self._room = metrics, room
        self._held, self._lock = 0, threading.Lock()
        self._rounds = 2
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tickets: dict[Request, _Ticket] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def require_room(self, count: int = 1) -> None:
        if self._held + count > self._room:
            message = f"The server is full, with {self._held} answers running or waiting."
            raise ApiError(f"{message} Try again shortly.", status=429, code="queue_full")

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        with self._lock:
            self.require_room(len(requests))
            self._held += len(requests)
        for request in requests:
            self._orders.put(functools.partial(self._add, request, listener, Timer()))

    def abort(self, requests: Sequence[Request]) -> None:
        """Those that have finished are left be."""
        for request in requests:
            self._orders.put(functools.partial(self._abort, request))

    def replace(self, scheduler: Scheduler) -> None:
        """New requests go to `scheduler`. The others finish where they are."""
        self._orders.put(lambda: self._schedulers.append(scheduler))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            while not (self._tickets and self._orders.empty()):
                if (order := self._orders.get()) is None:
                    return
                order()
                self._take_stock()
            for scheduler in self._schedulers:
                self._step(scheduler)
            self._take_stock()

    def _take_stock(self) -> None:
        *retired, current = self._schedulers
        self._schedulers = [*(own for own in retired if own.unfinished), current]
        self._metrics.show_load(self._schedulers)

    def _add(self, request: Request, listener: Listener, timer: Timer) -> None:
        self._tickets[request] = _Ticket(self._schedulers[-1], listener, timer)
        self._schedulers[-1].add(request)

    def _abort(self, request: Request) -> None:
        if ticket := self._tickets.get(request):
            answer = ticket.scheduler.abort(request)
            assert answer
            self._deliver(Update(request, answer.token_ids, answer, answer.logprobs or ()))

    def _step(self, scheduler: Scheduler) -> None:
        began = time.monotonic()
        try:
            updates = scheduler.step(self._rounds)
        except Exception:  # Such as a lack of memory. The batch is lost, but the server goes on.
            _logger.exception("A step failed")
            scheduler.clear()
            lost = [own for own, ticket in self._tickets.items() if ticket.scheduler is scheduler]
            updates = [Update(own, [], Answer(own, [], "error", [], [])) for own in lost]
        is_slow = time.monotonic() - began > self._rounds * _SLOW_ROUND_SECONDS
        self._rounds = 1 if is_slow else 2
        for update in updates:
            self._deliver(update)

    def _deliver(self, update: Update) -> None:
        ticket = self._tickets[update.request]
        self._metrics.count(update, ticket.timer)
        if update.answer:
            del self._tickets[update.request]
            with self._lock:
                self._held -= 1
        ticket.listener(update)
