"""`charging`: electric vehicles that choose when to charge, at a price that rises with the total load."""
