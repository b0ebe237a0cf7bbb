import os

from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Tests run side by side, and libraries' spinning threads would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
