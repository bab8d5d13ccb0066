"""The CPU back end: AVX-512, AVX2, SSE2 and NEON."""
