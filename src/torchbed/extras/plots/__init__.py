"""The style that other extras share for their figures."""
