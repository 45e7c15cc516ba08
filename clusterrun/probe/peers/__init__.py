"""A rank and its peers: which collectives it has entered, and the few that clusterrun makes itself."""
