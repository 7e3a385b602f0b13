"""A reader as the manual describes one."""

from collections import defaultdict
from contextlib import aclosing


class Screen:
    """It keeps each agent's replies, and the last number that it saw."""

    def __init__(self):
        self.last = 0
        self.events = []
        self.replies = defaultdict(list)
        self.drafts = defaultdict(str)

    def add(self, event):
        self.events.append(event)
        if event.seq is not None:
            assert event.seq > self.last
            self.last = event.seq
        if event.type == "text":
            self.drafts[event.task] += event.data["text"]
        elif event.type == "reset":
            self.drafts.pop(event.task, None)
        elif event.type == "model_finished":
            self.replies[event.task].append(self.drafts.pop(event.task, ""))

    async def read(self, run, until=lambda event: False, types=None):
        """Connect, and leave at the first event that passes the test. True if the stream ended first."""
        async with aclosing(run.events(types, after=self.last)) as events:
            async for event in events:
                self.add(event)
                if until(event):
                    return False
        return True

    @property
    def numbered(self):
        return [event for event in self.events if event.seq is not None]

    def of(self, type):
        return [event for event in self.events if event.type == type]


async def whole(run):
    screen = Screen()
    await screen.read(run)
    return screen
