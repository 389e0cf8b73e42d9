"""What to run: records, prediction and the decision. It needs no GPU."""
