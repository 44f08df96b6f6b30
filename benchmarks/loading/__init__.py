"""Loading needs the card, the cores and the page cache to itself, so it is timed apart from the other rows."""
