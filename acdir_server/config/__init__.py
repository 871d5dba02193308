"""An engine's checked configuration, its plug-ins and the hashes of its files."""
