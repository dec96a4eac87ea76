import os

# Tests count compiles, so they share no disk cache with each other or with the user.
os.environ["XLA_BACKEND_CACHE_DIR"] = ""
os.environ.setdefault("PJRT_DEVICE", "CPU")
