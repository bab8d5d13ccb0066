"""The requests and answers of other servers' APIs, a file for each."""
