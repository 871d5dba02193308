"""The one transformer that every family runs on, its parts, and a linear method for each weight format."""
