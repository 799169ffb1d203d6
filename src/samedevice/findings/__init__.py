"""Plain records, and the catalogue of rules. Imports no torch."""
