"""The steps by which a checkpoint becomes a graph through transformers and `torch.export`."""
