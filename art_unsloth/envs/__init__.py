"""Environments and tools. They see messages, never tokens."""
