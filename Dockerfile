# UNTRIED: this image has not been built or run. See docs/deployment.md.

# The full image has `strip`, which prune.py uses, and the same interpreter path as the slim one.
FROM python:3.14 AS build

# The scoring install has no training library. EXTRAS="" gives the smallest image, for single tables, and
# EXTRAS="[steps,text,tracing]" adds sentence encoders and OpenTelemetry.
ARG EXTRAS="[steps]"
COPY . /src
RUN python -m venv --without-pip /opt/podium \
    && pip --python /opt/podium/bin/python install --no-cache-dir --no-compile "/src/scoring${EXTRAS}" \
    && /opt/podium/bin/python /src/scoring/prune.py

FROM python:3.14-slim
COPY --from=build /opt/podium /opt/podium
ENV PATH="/opt/podium/bin:$PATH"
USER 65532:65532
EXPOSE 8001 8002

# This refuses to start without PODIUM_TOKEN, --token-file or --allow-unauthenticated.
ENTRYPOINT ["podium", "serve", "/models", "--host", "0.0.0.0", "--port", "8001", "--metrics-port", "8002"]
