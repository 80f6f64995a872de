"""Workers in processes of our own."""
