"""Files to rows. Sources know nothing about pipes, workers or ranks."""
