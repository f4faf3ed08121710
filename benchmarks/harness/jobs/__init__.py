"""The models and steps that Shardline and its peers train."""
