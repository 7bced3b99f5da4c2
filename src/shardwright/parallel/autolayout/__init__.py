"""Choosing a layout: what a model uses, what that costs under each layout, and the best of those that fit."""
