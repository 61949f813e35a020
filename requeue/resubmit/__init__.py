"""Submits, resumes and cancels runs, always as the job's owner."""
