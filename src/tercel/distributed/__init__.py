"""Multi-process jobs."""
