# The API and the search. Build it from the root of the repository.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/*
COPY . /src
RUN pip install --no-cache-dir /src && rm -r /src \
    && useradd --system --uid 999 --create-home --home-dir /var/lib/ragtune ragtune
USER ragtune
WORKDIR /var/lib/ragtune
EXPOSE 8000
CMD ["ragtune", "serve", "--host", "0.0.0.0", "--no-worker"]
