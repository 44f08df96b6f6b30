"""What the compatibility layer and the exchange of arrays add to a call."""
