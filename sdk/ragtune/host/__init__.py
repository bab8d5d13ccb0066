"""`ragtune host`: one model's bundle behind the HTTP forms that clients already speak. See docs/host.md."""
