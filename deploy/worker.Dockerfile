# A CPU board. It needs a C compiler to link kernels. Build it from the root of the repository.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/ragtune ragtune
USER ragtune
WORKDIR /var/lib/ragtune
CMD ["ragtune", "worker"]
