"""The transformer layers that all families share, and a linear method for each weight format."""
