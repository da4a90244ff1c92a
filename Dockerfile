FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/foldline && /opt/foldline/bin/pip install --no-cache-dir '.[otel,postgres]'

FROM python:3.12-slim
RUN useradd --uid 10001 --no-create-home foldline && install -d -o foldline -g foldline -m 700 /data
COPY --from=build /opt/foldline /opt/foldline
ENV PATH=/opt/foldline/bin:$PATH FOLDLINE_HOST=0.0.0.0 FOLDLINE_PORT=8484 FOLDLINE_STORE=/data/store.db
USER 10001
VOLUME /data
EXPOSE 8484
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['FOLDLINE_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["foldline"]
CMD ["serve"]
