"""Running sites on real tensors, as the recorder meets them."""
