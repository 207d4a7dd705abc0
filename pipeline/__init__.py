"""Options in, batches out. Nothing here needs Lightning."""
