# A CUDA board, with nvcc. Build it from the root of the repository.
FROM nvidia/cuda:12.6.3-devel-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -r /var/lib/apt/lists/* \
    && python3 -m venv /opt/ragtune
ENV PATH=/opt/ragtune/bin:$PATH
COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/ragtune ragtune
USER ragtune
WORKDIR /var/lib/ragtune
CMD ["ragtune", "worker", "--backend", "cuda"]
