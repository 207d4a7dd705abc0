"""Writing a feed's episodes as a LeRobot dataset."""
