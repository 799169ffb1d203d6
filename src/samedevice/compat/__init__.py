"""Every private torch API and version difference."""
