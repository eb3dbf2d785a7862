"""Calls that need no builder, each a thin layer on the same reader and plan."""
