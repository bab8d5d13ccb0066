# A CPU board. It links kernels with a C compiler: on x86 also one for ARM, to build for boards that do not.
# Build it from the root of the repository.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    $([ "$(uname -m)" = x86_64 ] && echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross) && rm -r /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/ragtune ragtune
USER ragtune
WORKDIR /var/lib/ragtune
CMD ["ragtune", "worker"]
