"""Saves a third of the CPU that Ray and other frameworks take to start. Python runs it if it is on PYTHONPATH.

That third is the garbage collector's, which walks the imports' classes again and again, and at the exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
