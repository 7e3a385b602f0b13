"""Schedules: runs that start at set times, each once.

    Runtime(schedules={"nightly": Schedule(cron="0 2 * * *", timezone="Europe/Paris", role="clerk", task="Tidy up.")})

A runtime that has none loads only the settings and the `Scheduler`, and neither the rules nor cronsim.
"""

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports

if TYPE_CHECKING:
    from runtime.schedules._listing import read_schedules
    from runtime.schedules._scheduler import Scheduler
    from runtime.schedules._settings import Schedule, ScheduleName, request_for

__all__ = ["Schedule", "ScheduleName", "Scheduler", "read_schedules", "request_for"]

_EXPORTS = {"_listing": "read_schedules", "_scheduler": "Scheduler", "_settings": "Schedule ScheduleName request_for"}

if not TYPE_CHECKING:
    __getattr__ = lazy_exports(__name__, _EXPORTS)
