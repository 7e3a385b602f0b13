"""Collects a benchmark's figures: a line each on stderr as they come, and JSON on stdout at the end."""

import json
import sys


class Goals:
    def __init__(self):
        self.figures = {}
        self.goals = {}

    def note(self, name, **figures):
        self.figures[name] = figures
        _say(name, ", ".join(f"{key} {value:,.4g}" for key, value in figures.items()))

    def at_most(self, name, value, limit):
        self.goals[name] = {"value": value, "limit": limit, "met": value <= limit}
        _say(name, f"{value:,.4g} (goal {limit:,}: {'met' if value <= limit else 'MISSED'})")

    def finish(self):
        """The exit status."""
        print(json.dumps({"figures": self.figures, "goals": self.goals}))
        return 0 if all(goal["met"] for goal in self.goals.values()) else 1


def _say(name, text):
    print(f"{name:<44} {text}", file=sys.stderr, flush=True)
