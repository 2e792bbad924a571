"""File listing, lookup, caching and output manifests."""
