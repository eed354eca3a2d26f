"""Tables, curves and comparisons over runs."""
