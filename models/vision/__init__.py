"""The vision tower, and images and videos as a model sees them."""
