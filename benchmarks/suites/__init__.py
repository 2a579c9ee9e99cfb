"""One module for each kind of model. Heavy imports stay inside the contenders."""
