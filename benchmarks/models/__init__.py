"""Whole models beside their peers: speed, accuracy and memory."""
