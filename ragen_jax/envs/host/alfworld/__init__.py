"""ALFWorld: household tasks in text, played by its own engine."""
