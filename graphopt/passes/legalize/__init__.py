"""Passes that replace what some release or back end gets wrong."""
