"""Python runs this in each process that a test starts.

Most of those are little more than the import of torch and Lightning. A fifth of their time would go
to collections among those libraries' objects, on the way in and out.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
