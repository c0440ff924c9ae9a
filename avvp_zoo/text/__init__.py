"""Prompt templates for class names, and their text embeddings."""
