"""The vision tower: its parameters, its passes and its costs."""
