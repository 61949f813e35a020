"""Finds the cause of a failure: in an exception, in a log, or in the stacks of a hung job."""
