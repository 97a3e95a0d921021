"""To come."""

MEASUREMENTS: dict = {}
BLOCKS: tuple = ()
PICTURES: tuple = ()
