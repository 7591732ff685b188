FROM python:3.14-slim

# The keys in the mounted directories are readable only by the user who wrote them.
ARG USER_ID=1000
RUN useradd --create-home --uid "$USER_ID" flower

COPY . /source
RUN pip install --no-cache-dir --compile "/source[ibm]" && rm -r /source

USER flower
WORKDIR /home/flower
ENV NUMBA_CACHE_DIR=/home/flower/.cache/numba PYTHONUNBUFFERED=1

# Compiles the kernels into the image, which each new container would otherwise do again.
RUN flwr-faaa run --set num-server-rounds=1 --out warm-up && rm -r warm-up

CMD ["flwr-faaa", "--help"]
