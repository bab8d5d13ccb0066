"""Recorded timings of many schedules, and search strategies replayed against them."""
