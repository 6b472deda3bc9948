"""What all HTTP routes share: access, bodies, answers and connections."""
