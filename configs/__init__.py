"""Commented configs: one per format, and the papers' data recipes. `--config NAME` finds them."""
