"""Each turns its own messages into calls of a service, and the results back."""
