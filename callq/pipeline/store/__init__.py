"""The folder that keeps values, and what they were made from, between builds."""
