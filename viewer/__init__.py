"""The page that shows a dataset. `server` and `app` need the extra `viewer`."""
