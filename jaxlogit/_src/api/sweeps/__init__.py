"""Many fits of one X: penalties, folds and resamples."""
