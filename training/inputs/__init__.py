"""Opens and checks what a job names: its model, its adapters and its data."""
