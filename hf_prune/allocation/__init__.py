"""Scores and costs in, choices out. Nothing here sees a model."""
