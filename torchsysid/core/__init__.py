"""Parameters, the unit box, and the way a user's model is called."""
