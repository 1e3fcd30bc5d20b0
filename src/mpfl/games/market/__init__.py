"""`cournot`: an electricity market in which owners choose their units' hourly output."""
