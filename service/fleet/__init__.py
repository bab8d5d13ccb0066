"""The boards of a service.

attaching   registers a board, and tells it its broker
logins      gives each board a Redis login that reaches only its class's queue
health      drain, and quarantine for failing or drifting
retries     retry, or set aside, a round whose board fell silent or failed
revoking    cuts off a token or a board, and withdraws results
"""
