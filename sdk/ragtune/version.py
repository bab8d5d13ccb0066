"""The release, shared by both distributions."""

VERSION = "0.2.0"
