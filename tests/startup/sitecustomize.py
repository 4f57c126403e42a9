"""The Makefile has each Python of the tests import this first, and so those that a test starts.

JAX, torch and transformers make millions of objects that last. Scanning them for garbage, again and
again and then at exit, takes a third of a short process.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 50)
atexit.register(gc.freeze)
