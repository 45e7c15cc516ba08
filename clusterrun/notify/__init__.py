"""Notifications: which events call for one, and how it is sent."""
