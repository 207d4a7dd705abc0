"""One reader per format: files in, episodes out."""
