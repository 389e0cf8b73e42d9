"""From a call's arrays to a launch: arguments, records, prediction and the warm path."""
