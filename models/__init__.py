"""One decoder, and each model family as data. Knows no file format."""
