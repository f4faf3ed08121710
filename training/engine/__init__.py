"""One rank's weights, and one step on them."""
