"""Front doors for pytest and IPython."""
