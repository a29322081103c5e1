"""Tells a waiting rank why it waits: who has left, who is absent, and where they are."""
