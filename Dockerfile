# A later Debian has a later PostgreSQL, which would not open the databases that users' runs hold.
ARG BASE=python:3.14-slim-bookworm
FROM ${BASE}
# The build of torch: cu132, cu126 or cpu. docs/cluster.md has the driver that each needs.
ARG CUDA=cu132
COPY constraints.txt /opt/source/
COPY container /opt/source/container
RUN /opt/source/container/install.sh "${CUDA}"
COPY pyproject.toml README.md /opt/source/
COPY blocknas /opt/source/blocknas
RUN /opt/source/container/install-package.sh
ENV PATH=/opt/blocknas/bin:/usr/local/bin:/usr/bin:/bin PYTHONNOUSERSITE=1 LANG=C.UTF-8 ORT_DISABLE_TELEMETRY=1
WORKDIR /work
ENTRYPOINT ["/opt/source/container/entrypoint.sh"]
