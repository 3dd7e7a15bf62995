"""The bridge's event dispatcher, through which a program hears of compilations, fallbacks and flushes."""

import datetime
import enum
from collections.abc import Callable
from dataclasses import dataclass

Callback = Callable[[datetime.datetime, list[tuple[str, str]]], object]


class EventId(enum.Enum):
    GRAPH_COMPILATION = enum.auto()
    CPU_FALLBACK = enum.auto()
    CACHE_HIT = enum.auto()
    CACHE_MISS = enum.auto()
    MEMORY_DEFRAGMENTATION = enum.auto()
    MARK_STEP = enum.auto()


@dataclass(eq=False)
class Subscription:
    event: EventId
    callback: Callback


class EventDispatcher:
    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []

    @staticmethod
    def instance() -> "EventDispatcher":
        return dispatcher

    def subscribe(self, event: EventId, callback: Callback) -> Subscription:
        subscription = Subscription(event, callback)
        self._subscriptions.append(subscription)
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)

    def announce(self, event: EventId, **details: object) -> None:
        # A copy, since a callback may unsubscribe.
        for subscription in self._subscriptions.copy():
            if subscription.event is event:
                pairs = [(name, str(value)) for name, value in details.items()]
                subscription.callback(datetime.datetime.now(), pairs)


dispatcher = EventDispatcher()
