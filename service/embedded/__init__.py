"""The stack that `ragtune tune` and `ragtune serve` start: the API in a thread, and two Celery workers as children.

Several stacks may share one home. Each has its own port, and they meet in the database and the broker's folder.
"""
