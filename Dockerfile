# One image for the agent, the collector, and the probe that training pods copy. NVML comes from the host's driver.
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/rankmem \
 && /opt/rankmem/bin/pip install --no-cache-dir /src \
 && cp -R "$(/opt/rankmem/bin/rankmem probe-dir)" /opt/rankmem/probe

FROM python:3.11-slim
COPY --from=build /opt/rankmem /opt/rankmem
RUN install -d -o 19470 -g 19470 /var/lib/rankmem /run/rankmem
ENV PATH=/opt/rankmem/bin:$PATH
ENV RANKMEM_DATA_DIR=/var/lib/rankmem
# A number, so that Kubernetes can tell that it is not root, and one that other images are unlikely to use.
USER 19470:19470
EXPOSE 19470 19471
ENTRYPOINT ["rankmem"]
CMD ["--help"]
