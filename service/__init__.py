"""The REST API, the life cycle of jobs, the embedded stack and the command line."""
