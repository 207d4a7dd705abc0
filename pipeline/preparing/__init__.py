"""A first start's work, as tasks for any executor."""
