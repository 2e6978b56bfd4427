"""A result as text, tables and figures."""
