"""The record of a failure, and its words, text and page."""
