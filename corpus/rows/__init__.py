"""What a record means: its columns, its messages, or its tokens."""
