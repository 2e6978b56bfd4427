"""How far an estimate can be trusted: standard errors, profiles, the bootstrap, bands and design."""
