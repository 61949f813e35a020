"""The callbacks for Lightning and the Hugging Face Trainer, which write their own files."""
