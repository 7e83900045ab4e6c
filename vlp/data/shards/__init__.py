"""Webdataset shards: building, indexing, reading and checking them."""
