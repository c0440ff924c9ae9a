"""The pages on which people look at predictions and correct them."""
