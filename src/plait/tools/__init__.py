"""What helps to judge a model on Plait: timing it beside other engines, and verifying it."""
