"""The episode table, and the filters, splits and weights that rest on it."""
