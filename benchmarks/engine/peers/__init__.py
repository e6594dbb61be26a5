"""The engines that ours is timed against."""
