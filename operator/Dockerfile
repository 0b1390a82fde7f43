# The operator, the gateway and the store. Built from the repository's root, by `make images`.
ARG PYTHON_BASE=docker.io/library/python:3.14-slim

FROM ${PYTHON_BASE} AS wheel
WORKDIR /source
COPY . .
RUN python3 -m pip install --quiet --no-cache-dir --constraint requirements.lock hatchling \
    && python3 -m hatchling build --target wheel

FROM ${PYTHON_BASE}
RUN --mount=type=bind,from=wheel,source=/source,target=/source \
    python3 -m pip install --quiet --no-cache-dir --constraint /source/requirements.lock \
        "$(echo /source/dist/*.whl)[operator,engine]" \
    # kopf asks for the name of its user.
    && echo 'enginefleet:x:65532:65532::/tmp:/usr/sbin/nologin' >> /etc/passwd
ENV HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python3", "-m", "enginefleet.cli"]
