"""`acdir bench`: the server over HTTP, beside the card's physical limit and a plain sampling loop."""
