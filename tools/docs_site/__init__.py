"""Generating the reference pages, and staging the manual for Zensical."""
