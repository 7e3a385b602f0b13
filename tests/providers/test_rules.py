"""The pure rules, with the time as an argument."""

import heapq
import json
from collections import Counter
from functools import reduce
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.providers import ModelSettings, ProviderSettings, estimate_tokens
from runtime.providers._admission import Ticket, TicketOutcome
from runtime.providers._admission._adaptive_rate import AdaptiveRate
from runtime.providers._admission._breaker import LONGEST_COOL_DOWN, PROBE_LEASE, RUN_OF_FAULTS, Breaker
from runtime.providers._admission._buckets import Bucket
from runtime.providers._admission._limiter import KeyLimits, Limiter
from runtime.providers._admission._queue import LAYER_ADVANTAGE, FairQueue
from runtime.providers._call import BACKOFF
from runtime.providers._wire import Quota
from runtime.providers._wires._chat import ChatDecoder
from runtime.providers._wires._dialect import Target
from runtime.providers._wires._headers import quotas, retry_after
from runtime.providers._wires._sse import EventStream
from tests.providers.canned import delta
from tests.providers.support import ask

quick = settings(max_examples=40)
seconds = st.floats(0, 20)
NOON = 1_767_268_800  # 2026-01-01T12:00:00Z


@quick
@given(st.floats(0.1, 100), st.floats(1, 50), st.lists(st.tuples(seconds, st.floats(0, 1)), max_size=40))
def test_a_bucket_gives_no_more_than_its_burst_and_rate_over_any_span(rate, capacity, demands):
    bucket, now, taken = Bucket(rate, capacity), 0.0, []
    for gap, share in demands:
        now += gap + bucket.delay(share * capacity, now + gap)
        assert bucket.delay(share * capacity, now) == 0
        bucket.take(share * capacity, now)
        taken.append((now, share * capacity))
    for n, (since, _) in enumerate(taken):
        assert sum(amount for _, amount in taken[n:]) <= capacity + rate * (now - since) + 1e-6


@quick
@given(st.integers(1, 10_000))
def test_backoff_grows_and_is_bounded(failures):
    delay = reduce(lambda last, _: BACKOFF.after(last), range(failures), 0.0)
    assert 0 < delay == min(0.25 * 2 ** min(failures - 1, 30), 8) <= BACKOFF.after(delay) <= 8


def drain(queue, turns=None):
    order = []
    while (heads := queue.heads()) and len(order) != turns:
        queue.take(heads[0])
        order.append(heads[0])
    return order


@quick
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 4), st.booleans()), max_size=60))
def test_the_queue_serves_each_ticket_once_in_order_with_sessions_taking_turns(arrivals):
    queue, tickets = FairQueue(), [Ticket(f"{n:02}", "p", "m", s, layer) for n, (s, layer, _) in enumerate(arrivals)]
    for ticket in tickets:
        queue.push(ticket)
    for ticket, (*_, cancelled) in zip(list(tickets), arrivals, strict=True):
        if cancelled:
            queue.remove(ticket)
            tickets.remove(ticket)
    order = drain(queue)
    assert sorted(order, key=lambda t: (t.layer, t.session)) == sorted(tickets, key=lambda t: (t.layer, t.session))
    for layer in range(5):
        served = Counter()
        rounds = [(served.update(t.session), served[t.session])[1] for t in order if t.layer == layer]
        assert rounds == sorted(rounds)


def test_a_retry_goes_first_but_wins_a_busy_session_no_extra_turn():
    queue = FairQueue()
    for name in ("a1", "b1", "b2", "c1"):
        queue.push(Ticket(name, "p", "m", session=name[0]))
    for name in ("b0", "d0"):
        queue.push(Ticket(name, "p", "m", session=name[0], retry=True))
    assert [ticket.id for ticket in drain(queue)] == ["d0", "a1", "b0", "c1", "b1", "b2"]


@pytest.mark.parametrize("gap", [1, 2, 3])
def test_a_higher_layer_goes_first_but_starves_nobody_however_it_arrives(gap):
    queue, ids, served = FairQueue(), map(str, count()), []
    for _ in range(5):
        queue.push(Ticket(next(ids), "p", "m", layer=1))
    while served.count(1) < 5:
        queue.push(Ticket(next(ids), "p", "m", layer=1 + gap))
        served += [ticket.layer for ticket in drain(queue, 1)]
        assert len(served) <= 5 * (LAYER_ADVANTAGE**gap + 1)
    assert served.count(1 + gap) >= 4 * LAYER_ADVANTAGE**gap


@quick
@given(
    st.lists(
        st.tuples(seconds, st.sampled_from(["send", "succeed", "fail", "fail", "withdraw"])), min_size=30, max_size=80
    )
)
def test_a_breaker_opens_only_on_a_run_of_faults_sends_one_probe_and_never_sticks(steps):
    breaker, now, flying, run, probe = Breaker(), 0.0, [], 0, None
    for n, (gap, action) in enumerate(steps):
        now, was_closed = now + gap / 10 + 0.001, breaker.opened_at is None
        if not breaker.delay(now) and (action == "send" or not flying):
            assert was_closed or probe not in flying or now >= probe[1] + PROBE_LEASE
            breaker.sent(str(n), now)
            flying.append((str(n), now))
            probe = None if was_closed else flying[-1]
        if action != "send" and flying:
            request, sent_at = flying.pop(0)
            if action == "succeed":
                breaker.succeeded(sent_at, now)
            elif action == "fail":
                breaker.failed(request, sent_at, now)
            breaker.withdrawn(request, now)
            run = {"succeed": 0, "fail": run + 1}.get(action, run)
        if was_closed and breaker.opened_at is not None:
            assert run >= RUN_OF_FAULTS
        assert breaker.delay(now) <= (PROBE_LEASE if probe in flying else LONGEST_COOL_DOWN) + 1e-9


class Simulation:
    """A gate with an endless backlog, before a server that has a rate limit, a concurrency limit or both."""

    def __init__(self, *, latency, rps=1e9, concurrency=1e9, burst_seconds=1, headers=False, **configured):
        self.limiter = Limiter("p", ProviderSettings(**configured), KeyLimits(AdaptiveRate()), 1000, 0.0)
        self.latency, self.concurrency, self.headers = latency, concurrency, headers
        self.bucket = Bucket(rps, max(1, rps * burst_seconds))
        self.now, self.serving, self.ends, self.ids = 0.0, 0, [], map(str, count())

    def run(self, seconds):
        """Returns the share of requests that were refused, and the requests served per second."""
        tally, until = Counter(), self.now + seconds
        while self.now < until:
            ticket = Ticket(next(self.ids), "p", "m")
            delay = max(self.limiter.delays(ticket, self.now))
            if self.ends and self.ends[0][0] <= self.now + delay:
                self.now, _, ticket, kind = heapq.heappop(self.ends)
                self.serving -= kind == "ok"
                self.limiter.settle(ticket, TicketOutcome(kind, retry_after=None if kind == "ok" else 1), self.now)
            elif delay:
                self.now += delay + 1e-9
            else:
                tally[self.send(ticket)] += 1
        return tally["rate_limited"] / tally.total(), tally["ok"] / seconds

    def send(self, ticket):
        self.limiter.grant(ticket, self.now)
        kind = "rate_limited" if self.bucket.delay(1, self.now) or self.serving >= self.concurrency else "ok"
        if kind == "ok":
            self.bucket.take(1, self.now)
            self.serving += 1
        if self.headers:
            limit, left = self.bucket.capacity, self.bucket.level(self.now)
            self.limiter.observe(
                ticket, [Quota("requests", limit, int(left), (limit - left) / self.bucket.rate)], self.now
            )
        heapq.heappush(self.ends, (self.now + (self.latency if kind == "ok" else 0.02), ticket.id, ticket, kind))
        return kind


@settings(max_examples=8)
@given(st.floats(5, 100), st.floats(0.05, 5), st.sampled_from([1, 10]))
@pytest.mark.slow
def test_an_unknown_rate_is_found_and_mostly_used(rps, latency, burst_seconds):
    simulation = Simulation(rps=rps, latency=latency, burst_seconds=burst_seconds)
    simulation.run(20)
    refused, served = simulation.run(40)
    assert refused < 0.08
    assert served > 0.7 * rps


@pytest.mark.parametrize(("concurrency", "latency"), [(1, 0.5), (8, 0.2), (10, 20), (60, 2)])
def test_an_unknown_concurrency_limit_is_found_and_mostly_used(concurrency, latency):
    simulation = Simulation(concurrency=concurrency, latency=latency)
    simulation.run(30)
    refused, served = simulation.run(100)
    assert refused < 0.3 if latency > 10 else refused < 0.05
    assert served > 0.7 * concurrency / latency


def test_what_a_pause_held_back_is_made_up_from_the_servers_refill():
    simulation = Simulation(rps=50, latency=0.1)
    assert simulation.run(8)[1] * 8 > 0.95 * (50 + 8 * 50)


def test_a_server_that_refuses_the_catching_up_is_not_asked_again():
    pace, now, haste = AdaptiveRate(), 0.0, []
    for requests in (100, 200, 10, 200, 200):  # and then a 429
        times = []
        for _ in range(requests):
            while delay := pace.delay(now):
                now += delay
            pace.sent(now)
            times.append((now, pace.per_second))
        haste.append(times[8][0] > times[7][0] and round(1 / (times[8][0] - times[7][0]) / times[7][1]))
        pace.refused(now, 1, 0, now)
    assert haste[1:] == [1, 2, 1, 1]


def test_arrears_that_nobody_made_up_end_with_the_caution():
    pace, burst = AdaptiveRate(), 0
    for now in (1, 40):
        pace.sent(now)
        pace.refused(now, 30, 0, now)
    pace.sent(1000)
    while not pace.delay(1000):
        pace.sent(1000)
        burst += 1
    assert burst == 31


@pytest.mark.parametrize("lifted_after", [56, 58, 60, 62, 64])
def test_the_pace_recovers_when_a_limit_is_lifted(lifted_after):
    simulation = Simulation(rps=2, latency=0.1)
    simulation.run(lifted_after)
    simulation.bucket = Bucket(100, 100)
    simulation.run(20)
    assert simulation.run(10)[1] > 70


@pytest.mark.parametrize(
    ("calls", "configured", "within"),
    [(32, {}, 1e-6), (100, {}, 0.6), (1000, {}, 1.1), (1000, {"requests_per_minute": 600_000}, 1e-6)],
)
def test_a_healthy_providers_first_burst_is_soon_out(calls, configured, within):
    simulation = Simulation(latency=10, **configured)
    simulation.run(within)
    assert simulation.limiter.snapshot(0, within).requests >= calls


def test_limits_stated_in_headers_are_kept_without_a_429():
    refused, served = Simulation(rps=5, latency=1, burst_seconds=60, headers=True).run(120)
    assert (refused, served > 0.9 * (5 + 300 / 120)) == (0, True)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after": "2"}, 2),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Thu, 01 Jan 2026 12:00:30 GMT"}, 30),
        ({"retry-after": "Thu, 01 Jan 2026 11:00:00 GMT"}, 0),
        ({"retry-after": "Thu, 01 Jan 2026 11:00:30 GMT", "date": "Thu, 01 Jan 2026 11:00:00 GMT"}, 30),
        ({"retry-after": str(NOON + 7)}, 7),
        ({"retry-after": "soon", "retry-after-ms": "nan"}, None),
        ({"retry-after": "-5"}, None),
        (
            {"x-ratelimit-limit-tokens": "9", "x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m30s"},
            90,
        ),
        ({}, None),
    ],
)
def test_retry_after_is_read_in_every_form(headers, wait):
    assert retry_after(headers, NOON) == wait


def test_both_vendors_limit_headers_are_read_and_nonsense_is_ignored():
    headers = {
        "x-ratelimit-limit-requests": "500",
        "x-ratelimit-remaining-requests": "499",
        "x-ratelimit-reset-requests": "120ms",
        "x-ratelimit-limit-tokens": "-1",
        "x-ratelimit-remaining-tokens": "-1",
        "anthropic-ratelimit-input-tokens-limit": "900",
        "anthropic-ratelimit-input-tokens-remaining": "0",
        "anthropic-ratelimit-input-tokens-reset": "2026-01-01T12:00:45Z",
    }
    assert quotas(headers, NOON) == [Quota("requests", 500, 499, 0.12), Quota("input-tokens", 900, 0, 45)]


@quick
@given(st.lists(st.text(max_size=8), max_size=6), st.sampled_from(["\n", "\r\n"]), st.integers(1, 40), st.booleans())
def test_a_stream_reads_the_same_however_it_is_split_and_spelt(pieces, newline, size, bom):
    events = [*(delta(content=piece) for piece in pieces), delta("stop")]
    lines = (f"data:{json.dumps(event, ensure_ascii=False)}{newline * 2}: keep-alive{newline * 2}" for event in events)
    data = ("\ufeff" * bom + "".join(lines)).encode()
    stream = EventStream(ChatDecoder(Target("p/m", "m", ModelSettings(), vendors=False, prompt_cache=False), {}))
    streamed = "".join(stream.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert streamed == stream.reply().message.text == "".join(pieces)


@pytest.mark.parametrize(("text", "at_least"), [("plain words " * 100, 300), ("漢字" * 100, 400), ("", 4)])
def test_the_estimate_errs_high(text, at_least):
    assert at_least <= estimate_tokens(ask(text)) <= 1.5 * at_least + 12


def test_an_error_stands_with_its_age_until_a_later_request_of_that_model_and_key_succeeds():
    limiter = Limiter("p", ProviderSettings(api="openai-chat"), KeyLimits(AdaptiveRate()), 10, 0)
    early, failing, later = (Ticket(id, "p", "m") for id in "abc")
    others = Ticket("d", "p", "fallback"), Ticket("e", "p", "m", key="an account's")
    for ticket in (early, failing):
        limiter.grant(ticket, 0)
    limiter.settle(failing, TicketOutcome("server_error", "HTTP 503"), 1)
    for ticket in (*others, later):
        limiter.grant(ticket, 2)
    for ticket in (early, *others):
        limiter.settle(ticket, TicketOutcome("ok"), 3)
    assert (limiter.snapshot(0, 5).current_error, limiter.snapshot(0, 5).current_error_age) == ("HTTP 503", 4)
    limiter.settle(later, TicketOutcome("ok"), 6)
    assert (limiter.snapshot(0, 7).current_error, limiter.snapshot(0, 7).last_error) == (None, "HTTP 503")
