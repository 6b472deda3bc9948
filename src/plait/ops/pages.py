"""The sizes of a KV cache's pages, for those that need none of the ops in `kv_cache.py`."""

PAGE, KEY_PANEL = 256, 32  # In tokens.
