# One image for the server, the devices and `fedtide certs`. Its context is the repository's root.
ARG BASE=python:3.11.13-slim-bookworm
# pip's own index has torch with gigabytes of CUDA libraries. compose.gpu.yaml empties this to get those.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

FROM ${BASE} AS build
ARG TORCH_INDEX
ENV PATH=/opt/fedtide/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt .
RUN python -m venv /opt/fedtide \
  && /opt/fedtide/bin/pip install --no-compile ${TORCH_INDEX:+--index-url $TORCH_INDEX} --no-deps torch
COPY . .
RUN pip install --no-compile '.[privacy]'
# No container uses the libraries' own tests, their C++ headers, or the uv with which Flower installs apps.
RUN cd /opt/fedtide/lib/python*/site-packages \
  && rm -rf /opt/fedtide/bin/uv torch/test torch/include pyarrow/include \
  && find torch/bin -type f ! -name torch_shm_manager -delete \
  && find networkx pandas pyarrow scipy sklearn sympy -type d -name tests -prune -exec rm -r {} +
# This writes bytecode only for the modules that are in use, and fails if one of them is gone.
RUN cd / && python -c 'import fedtide, opacus, pkgutil, torch._dynamo; \
  [__import__(m.name) for m in pkgutil.walk_packages(fedtide.__path__, "fedtide.") if "__" not in m.name]'

FROM ${BASE}
ARG TORCH_INDEX
# A new volume takes the owner and the mode of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 fedtide \
  && install --directory --owner fedtide --group fedtide /results /packages \
  && install --directory --owner fedtide --group fedtide --mode 700 /site
COPY --from=build /opt/fedtide /opt/fedtide
COPY constraints.txt deploy/requirements.sh /opt/fedtide/
# /packages has a Python of its own once requirements.sh has installed something there.
ENV PATH=/packages/bin:/opt/fedtide/bin:$PATH PYTHONUNBUFFERED=1 FLWR_TELEMETRY_ENABLED=0 TORCH_INDEX=$TORCH_INDEX
USER 10001
WORKDIR /results
ENTRYPOINT ["python", "-Pm", "fedtide"]
CMD ["--help"]
