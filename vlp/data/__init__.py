"""Sources, shards, the sample stream, decoding and views."""
