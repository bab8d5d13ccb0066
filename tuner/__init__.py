"""The compiler and the search. It knows nothing of HTTP, SQL or Celery."""
