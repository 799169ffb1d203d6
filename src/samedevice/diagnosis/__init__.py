"""From a fault to its cause: the line that must change, and how."""
