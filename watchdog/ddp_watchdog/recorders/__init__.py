"""The recorders, which journal the calls of an unedited program. Internal."""
