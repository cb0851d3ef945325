"""What a product needs from a `distributed` cluster."""
