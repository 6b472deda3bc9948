"""The steps of `plait run`, from reading its input to writing its table."""
