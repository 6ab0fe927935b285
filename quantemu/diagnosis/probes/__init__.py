"""Experiments for a device that settle the rules we could only infer."""
