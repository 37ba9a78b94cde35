"""Objects that live in processes of their own."""
