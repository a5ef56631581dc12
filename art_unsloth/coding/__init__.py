"""Coding problems: reading them, finding the program in a reply, and grading it."""
