"""Learning from the service's history: which model is in use, training the next, and reporting on them."""
