"""From a row's images and videos to their tokens and pixels."""
