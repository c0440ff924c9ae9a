"""Using models on a split or on video files, trained or zero-shot."""
