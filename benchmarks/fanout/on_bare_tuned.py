"""The bare SDK with the garbage collector's threshold that beamtree sets, to show how much of the gap that is."""

import gc
import runpy

gc.set_threshold(50_000)
runpy.run_module("benchmarks.fanout.on_bare")
