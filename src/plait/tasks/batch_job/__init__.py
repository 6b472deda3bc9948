"""The resumable job behind `plait run`, from files to a table. It starts in `request.py`."""
