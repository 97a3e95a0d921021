"""From a log to a decision: is speculation worth it, and then a drafter in a budget of time."""
