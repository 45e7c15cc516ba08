"""What admins ask of a cluster: draft its cluster file, check it, and add up its usage."""
