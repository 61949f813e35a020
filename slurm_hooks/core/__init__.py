"""The vocabulary of every part: config, events, causes and findings."""
