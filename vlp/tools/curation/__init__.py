"""What `audit` and `filter_shards` measure of a data set, and the rules that act on it."""
