"""One folder for each way to turn a nest into running code. They know no operator's name."""
