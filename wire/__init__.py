"""What the service and its boards share: their messages, the broker, and how a consumer runs and stops."""
