"""What a deployed site agrees to, and its account of what it sent."""
