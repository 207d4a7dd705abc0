"""The DataLoader, with its threads, its workers and the loop around it."""
