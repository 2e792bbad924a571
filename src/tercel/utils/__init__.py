"""File I/O, console output, downloads and concurrency."""
