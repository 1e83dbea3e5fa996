"""Process groups, collectives, and the launcher of local ranks."""
