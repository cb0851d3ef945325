"""Run a plan: as a lazy product, out of core, or as a loop."""
