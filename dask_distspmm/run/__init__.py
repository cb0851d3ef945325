"""Run a plan: its tasks, and the exchange of rows between workers."""
