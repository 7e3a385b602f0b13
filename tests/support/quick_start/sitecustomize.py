"""Halves the CPU that Ray's processes and other frameworks take to start. Python runs it if it is on PYTHONPATH.

That half is the garbage collector's, which walks the classes that imports have made again and again, and at the exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
