"""The built-in datasets, and how their files are found or downloaded."""
