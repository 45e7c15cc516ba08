"""One attempt, as its supervisor launches, watches and ends it."""
