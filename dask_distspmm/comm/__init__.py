"""How rows get from one worker to another."""
