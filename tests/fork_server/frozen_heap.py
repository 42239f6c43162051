"""Hides a million imported objects from the collector. A rank that walked them would also copy all their pages."""

import atexit
import gc

gc.freeze()
# Triton would report its frozen objects as leaks.
atexit.register(gc.unfreeze)
