"""The events of training, and the features that subscribe to them."""
