"""What commands do beside serving."""
