"""The host's virtual machine, which runs compiled clusters, transfers and control flow in turn."""
