"""The single interception point, and the history of every tensor."""
