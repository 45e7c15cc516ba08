"""The soak: seeded faults that must all be recovered, and seeded healthy runs that must all be left alone."""
