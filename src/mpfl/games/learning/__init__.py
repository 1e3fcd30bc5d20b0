"""`personalized`: sites that each fit their own model, drawn towards the mean of the others'."""
