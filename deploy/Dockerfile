# One image for the server, the devices and `fedtide certs`. Its context is the repository's root.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
# PyPI's torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python -m venv /opt/fedtide
COPY constraints.txt .
RUN /opt/fedtide/bin/pip install --constraint constraints.txt --index-url ${TORCH_INDEX} --no-deps torch
COPY . .
RUN /opt/fedtide/bin/pip install --constraint constraints.txt .

FROM ${BASE}
# A new volume takes the owner and the mode of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 fedtide \
  && install --directory --owner fedtide --group fedtide /results \
  && install --directory --owner fedtide --group fedtide --mode 700 /site
COPY --from=build /opt/fedtide /opt/fedtide
ENV PATH=/opt/fedtide/bin:$PATH PYTHONUNBUFFERED=1 FLWR_TELEMETRY_ENABLED=0
USER 10001
WORKDIR /results
ENTRYPOINT ["fedtide"]
CMD ["--help"]
