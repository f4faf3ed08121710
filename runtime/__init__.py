"""What any distributed job needs, whatever it trains: its ranks, their meeting, and their supervision."""
