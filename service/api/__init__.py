"""The REST API. Routes are thin: one module for each topic, with the work done in `service` and `db`."""
