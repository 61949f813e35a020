"""Events to and from Redis, which is optional."""
