"""Actors whose state, mailbox and timers survive `kill -9`.

Each one is a run that stays unfinished for as long as the actor lives, with one process at the actor's key. Its
state, unread messages, timers and outbox are the run's notes. Every so often the run is renewed: one commit empties it
and writes those notes again, so that its history stays short.
"""

from runtime.durable_actors._actor import DurableActor, check_class
from runtime.durable_actors._address import DurableVia
from runtime.durable_actors._inspection import contents_of, facts_of
from runtime.durable_actors._records import ActorReply, Delivery
from runtime.durable_actors._run import misfit_of
from runtime.durable_actors._service import DurableActors

__all__ = [
    "ActorReply",
    "Delivery",
    "DurableActor",
    "DurableActors",
    "DurableVia",
    "check_class",
    "contents_of",
    "facts_of",
    "misfit_of",
]
