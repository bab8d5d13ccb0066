"""History in bulk: export, import and pruning."""
