"""From files and arrays to timed pictures, and which of them a model sees."""
