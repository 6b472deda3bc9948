"""Child processes that answer requests, share memory with their parent, and never outlive it."""
