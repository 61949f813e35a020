"""Sends events to and reads them from Redis, which is optional."""
