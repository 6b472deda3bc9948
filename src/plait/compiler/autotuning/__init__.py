"""`placement="measured"`: times the backends on a real call, and places nodes by the result."""
