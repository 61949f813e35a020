"""`resurge test-resume`, which shows whether a script resumes exactly, and if not, why."""
