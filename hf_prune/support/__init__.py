"""Errors, checks of settings, files and tables: what every other part uses."""
