"""The release, shared by both distributions."""

VERSION = "0.1.0"
