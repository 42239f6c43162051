"""What is known of each sharded parameter: its layout, its gradient, and whether it has changed."""
