"""One function for each command. Importing this package does not import Paddle."""
