"""What proposes tokens: the interface, lookup, trees, trained networks and their recipes."""
