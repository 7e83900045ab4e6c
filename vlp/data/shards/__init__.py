"""Find, index and read webdataset shards."""
