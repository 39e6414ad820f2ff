"""Notices replicas that drift apart, behind every interface."""
