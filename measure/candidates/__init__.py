"""A folder of CUDA candidates: built where there is no GPU, then checked and timed where there is no ragtune."""
