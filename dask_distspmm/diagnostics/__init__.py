"""What a product will do and has done: plans, reports and the dashboard."""
