"""The cache on disk. It is disposable: whatever goes wrong there is only a miss."""
