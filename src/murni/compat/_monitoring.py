"""`jax.monitoring`: events that libraries record, passed on to the program's listeners. Murni records none."""

from collections.abc import Callable
from typing import Any

Listener = Callable[..., None]


class _Channel:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    def record(self, event: str, *values: Any, **labels: Any) -> None:
        for listener in list(self.listeners):
            listener(event, *values, **labels)


_CHANNELS = _events, _durations, _spans, _scalars = [_Channel() for _ in range(4)]


def _clear() -> None:
    for channel in _CHANNELS:
        channel.listeners.clear()


NAMES = {
    "clear_event_listeners": _clear,
    "record_event": _events.record,
    "record_event_duration_secs": _durations.record,
    "record_event_time_span": _spans.record,
    "record_scalar": _scalars.record,
    "register_event_duration_secs_listener": _durations.listeners.append,
    "register_event_listener": _events.listeners.append,
    "register_event_time_span_listener": _spans.listeners.append,
    "register_scalar_listener": _scalars.listeners.append,
    "unregister_event_duration_listener": _durations.listeners.remove,
    "unregister_event_listener": _events.listeners.remove,
    "unregister_event_time_span_listener": _spans.listeners.remove,
    "unregister_scalar_listener": _scalars.listeners.remove,
}
