"""`ragtune host` under load, beside `embed` and a server around sentence-transformers."""
