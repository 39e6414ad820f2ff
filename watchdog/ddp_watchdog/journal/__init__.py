"""The record that a rank keeps of its calls and of its end."""
