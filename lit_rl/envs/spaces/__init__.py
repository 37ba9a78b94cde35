"""Gymnasium spaces to arrays and back."""
