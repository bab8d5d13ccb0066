# A CUDA board. Triton and CuPy come as wheels, and the driver from the host (release 580 or later).
# Build it from the root of the repository.
FROM python:3.12-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY . /src
RUN pip install --no-cache-dir '/src[cuda]' && rm -r /src \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/ragtune ragtune
USER ragtune
WORKDIR /var/lib/ragtune
CMD ["ragtune", "worker", "--backend", "cuda"]
