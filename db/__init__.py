"""Tables, queries and migrations. SQL is the only truth."""
