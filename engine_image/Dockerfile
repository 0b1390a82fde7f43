# An engine's image: its makers' own, named by BASE, plus enginefleet. Built from the repository's root, by `make images`.
ARG BASE
ARG PYTHON_BASE=docker.io/library/python:3.14-slim

FROM ${PYTHON_BASE} AS wheel
WORKDIR /source
COPY . .
# pip comes along, because the makers' image may have none.
RUN python3 -m pip install --quiet --no-cache-dir --constraint requirements.lock --target tools hatchling pip \
    && PYTHONPATH=tools python3 -m hatchling build --target wheel

FROM ${BASE}
USER 0
RUN --mount=type=bind,from=wheel,source=/source,target=/source \
    python3 /source/engine_image/install.py /source/tools/pip /source/dist/*.whl \
    && echo 'enginefleet:x:65532:65532::/home/enginefleet:/usr/sbin/nologin' >> /etc/passwd \
    && install -d -m 1777 /home/enginefleet
# Any user id will do: engines keep their caches under HOME, and torch takes the user's name from USER.
ENV HOME=/home/enginefleet USER=enginefleet PYTHONUNBUFFERED=1
WORKDIR /home/enginefleet
USER 65532:65532
RUN python3 -B -c 'import enginefleet_engine.agent.__main__'
ENTRYPOINT ["python3", "-m", "enginefleet_engine.agent"]
