"""The boards of a service.

attaching   registers a board, and tells it its broker
logins      gives each board a Redis login that reaches only its class's queue
health      drain, and quarantine for failing or drifting
revoking    cuts off a token or a board, and withdraws results
"""
