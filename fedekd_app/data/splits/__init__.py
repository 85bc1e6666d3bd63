"""Dealing a site's patients into splits and folds, and keeping them there."""
