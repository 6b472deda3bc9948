"""What each kind of model does with a request, whatever the protocol that brought it."""
