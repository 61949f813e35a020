"""Provides the callbacks for Lightning and the Hugging Face Trainer."""
