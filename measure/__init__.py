"""Checking and timing, for boards and for the commands alike."""
