"""The workloads on pykka.ThreadingActor: a thread per actor."""

import threading

import pykka

from benchmarks.actors.measure import RING_SIZE, Bench


class Counter(pykka.ThreadingActor):
    count = 0

    def on_receive(self, message):
        if message == "inc":
            self.count += 1
        return self.count


class Node(pykka.ThreadingActor):
    def __init__(self, nodes, index, done):
        super().__init__()
        self.nodes, self.next, self.done = nodes, (index + 1) % RING_SIZE, done

    def on_receive(self, hops):
        if hops:
            self.nodes[self.next].tell(hops - 1)
        else:
            self.done.set()


def population(bench):
    with bench.spawning():
        for _ in range(bench.actors):
            Counter.start()
    threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    with bench.timed("stop_all_cpu_ms", 1):
        pykka.ActorRegistry.stop_all()
        for thread in threads:
            thread.join()


def messaging(bench):
    n, ref = bench.messages // 5, Counter.start()
    with bench.timed("call_cpu_us", n):
        for _ in range(n):
            ref.ask("get")
    with bench.timed("cast_cpu_us", 5 * n):
        for _ in range(5 * n):
            ref.tell("inc")
        assert ref.ask("get") == 5 * n
    nodes, done = [], threading.Event()
    nodes.extend(Node.start(nodes, i, done) for i in range(RING_SIZE))
    with bench.timed("ring_cpu_us", n):
        nodes[0].tell(n)
        done.wait()
    pykka.ActorRegistry.stop_all()


def main():
    bench = Bench("pykka")
    population(bench)  # Once: it takes seconds.
    for _ in bench.rounds:
        messaging(bench)
    bench.report()


if __name__ == "__main__":
    main()
