"""What proposes tokens: the interface, prompt lookup, the block backbone and the recipes."""
