"""The shared parts of importing other toolkits' weights. Each family has its own `convert.py`."""
