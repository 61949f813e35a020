"""What all packages share: config, events, causes, findings and small utilities."""
