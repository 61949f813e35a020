"""Guards a run against loss spikes: it finds them, replays them, and leaves out bad batches."""
