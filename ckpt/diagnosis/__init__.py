"""From the text of an error to its cause."""
