"""Looks at all nodes together: their health, their tests, and which of them are lemons."""
