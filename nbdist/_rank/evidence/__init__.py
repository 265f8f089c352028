"""What a rank tells the diagnosis of itself: its errors, its threads, its other waits and its timeline."""
